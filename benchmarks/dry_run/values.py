"""The contents of those device tensors that follow from host data alone, such as the lengths of packed sequences."""

import weakref

import torch

_LIMIT = 2**22  # bytes
_KNOWN = weakref.WeakKeyDictionary()  # from a storage on the device to its copy on the host


def can_keep(tensor):
    return not tensor.is_floating_point() and tensor.untyped_storage().nbytes() <= _LIMIT


def keep(tensor, value):
    storage = tensor.untyped_storage()
    if can_keep(tensor) and (storage in _KNOWN or tensor.nbytes == storage.nbytes()):
        _KNOWN.setdefault(storage, torch.UntypedStorage(storage.nbytes()))
        known(tensor).copy_(value)


def forget(tensor):
    _KNOWN.pop(tensor.untyped_storage(), None)


def known(tensor):
    """A host tensor with the same contents, or None."""
    if not tensor.is_cuda:
        return tensor
    if (storage := _KNOWN.get(tensor.untyped_storage())) is None:
        return None
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
