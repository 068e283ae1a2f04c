_target_: ${pkg:tasks.retrieval.Retrieval}
temperature: 0.1  # of the contrastive loss
ks: [1, 5]        # report recall@k for these
