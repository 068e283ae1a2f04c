kind: wandb  # set by choosing logger=

project: instep     # in W&B; WANDB_PROJECT replaces this default
entity: null        # W&B's user or team; null: your default
name: null          # null: the run folder's name
group: null         # in W&B, for runs that belong together
tags: []            # in W&B
mode: null          # online or offline; null: WANDB_MODE, or online if there is an API key
upload_best: false  # upload the best checkpoint as an artifact, at the end
