kind: wandb
project: instep
entity: null        # null: your default
name: null          # null: the run folder's name
group: null         # null: the sweep's name, if there is one
tags: []
mode: null          # online or offline; null: WANDB_MODE, or online if there is an API key
upload_best: false  # upload the best checkpoint as an artifact
