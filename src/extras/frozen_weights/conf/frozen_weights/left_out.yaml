# @package checkpoint
# For a recipe that trains a small part of a pretrained model.
save_frozen: false
