import pytest
import torch
import torch.nn.functional as F

from instep import fit, load_config, load_run
from instep.tasks import embedding_scores
from instep.tasks.retrieval import Retrieval
from tests.helpers import checkpoint, largest_gap, summary
from tests.tasks.examples import SHORT, assert_resumes_and_evaluates, on_three_ranks

SETTINGS = ["experiment=retrieval", "model=mlp", "optimizer=sgd", "data.batch_size=31"]


@pytest.fixture
def runs(on_ranks):
    return on_three_ranks(on_ranks, "retrieval", SETTINGS)


def test_negatives_span_the_ranks_with_the_gradient_of_one_process(runs):
    assert_resumes_and_evaluates(runs)
    fit(load_config([*SHORT, *SETTINGS, "run_dir=alone"]))
    assert largest_gap(checkpoint(runs / "unbroken")["model"], checkpoint("alone")["model"]) < 1e-5
    assert summary("alone")["best"]["monitor"] == "val/recall@1"


def test_negatives_span_the_pieces_of_a_batch():
    for pieces in (1, 3):
        fit(load_config([*SHORT, *SETTINGS, f"trainer.accumulate={pieces}", f"run_dir={pieces}x"]))
    assert largest_gap(checkpoint("3x")["model"], checkpoint("1x")["model"]) < 1e-5


def test_recall_and_nmi_equal_scikit_learns(runs):
    from sklearn.cluster import KMeans
    from sklearn.metrics import normalized_mutual_info_score
    from sklearn.neighbors import NearestNeighbors

    run = load_run(runs / "unbroken")
    with torch.no_grad():
        embeddings = torch.cat([F.normalize(run.model(images)) for images, _ in run.batches()])
    labels = torch.cat([labels for _, labels in run.batches()]).numpy()
    nearest = NearestNeighbors(n_neighbors=5).fit(embeddings).kneighbors(return_distance=False)
    for k in (1, 5):
        assert run.metrics[f"test/recall@{k}"] == pytest.approx(
            (labels[nearest[:, :k]] == labels[:, None]).any(1).mean()
        )
    clusters = KMeans(
        10, init=embedding_scores.spread_out(embeddings, 10).numpy(), tol=0
    ).fit_predict(embeddings)
    assert run.metrics["test/nmi"] == pytest.approx(normalized_mutual_info_score(labels, clusters))


def test_the_loss_is_the_supervised_contrastive_one():
    embeddings, labels = F.normalize(torch.randn(5, 3)), [0, 0, 1, 0, 2]
    terms = []
    for anchor in (0, 1, 3):
        scores = {
            n: (embeddings[anchor] @ embeddings[n] / 0.5).exp() for n in range(5) if n != anchor
        }
        terms.append(
            sum(-(scores[n] / sum(scores.values())).log() for n in scores if labels[n] == 0) / 2
        )
    mean = Retrieval(torch.nn.Identity(), [1], 0.5).contrast(embeddings, torch.tensor(labels))
    assert (mean.total / mean.count).item() == pytest.approx(sum(terms).item() / 3, rel=1e-5)


def test_blocks_give_the_neighbours_of_the_whole_matrix(monkeypatch):
    monkeypatch.setattr(embedding_scores, "BLOCK_ELEMENTS", 700)
    points = F.normalize(torch.randn(101, 8, generator=torch.Generator().manual_seed(0)))
    assert torch.equal(
        embedding_scores.neighbours(points, 3), torch.cdist(points, points).argsort(1)[:, 1:4]
    )
