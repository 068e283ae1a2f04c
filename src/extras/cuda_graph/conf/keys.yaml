trainer:
  cuda_graph: false  # true replays the step as one graph, and freezes its Python; auto: on one GPU
