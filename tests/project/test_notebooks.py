import nbformat
import pytest
from nbclient import NotebookClient

from instep.utils.project import PACKAGE
from tests import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.lengthy
def test_a_notebook_is_stored_clean_and_draws_its_pictures(path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or "sys.path" in cell.source for cell in code)
    assert not any(f"{PACKAGE}." in cell.source for cell in code), "only the public names"
    NotebookClient(notebook, timeout=240).execute()
    pictures = [
        output for cell in code for output in cell.outputs if "image/png" in output.get("data", {})
    ]
    assert len(pictures) == sum("plt.show()" in cell.source for cell in code) > 0
