# @package trainer
# For a recipe whose step is known to be safe in a graph.
cuda_graph: auto
