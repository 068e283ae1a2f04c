kind: none  # metrics.jsonl and media/ are still written
