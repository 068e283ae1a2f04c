# These replace the values in the checkpoint's own config. All other keys come from there.
ckpt: null     # for eval.py: a run's folder (its best checkpoint), or a checkpoint file
split: null    # for eval.py: a split's name, or all; null: test, or else val, or all of new data
run_dir: null  # null: a new folder under runs/

trainer:
  gpus: auto
  nodes: auto
  device: auto

launcher:
  kind: local
  restarts: 0

logger:
  kind: none

hydra:
  help:
    template: |
      Scores a checkpoint, and writes summary.json and predictions.csv.

      Examples:
        python src/eval.py ckpt=runs/NAME
        python src/eval.py ckpt=runs/NAME/checkpoints/last.pt split=val trainer.gpus=2
        python src/eval.py ckpt=runs/NAME data=image_folder data.root=new_photos split=all

      If the checkpoint's config names code that is not yours, it is refused without trust=true.
