from instep.utils import torch_private


def test_what_only_explains_a_fault_survives_a_torch_without_it():
    changed = object()
    assert torch_private.collectives_entered(changed) == 0
    assert torch_private.has_unsynced_gradients(changed) is False
