"""A quantised tensor, in a module that pickle can name."""

import torch


class Packed(torch.Tensor):
    """As torchao's tensors: floats from outside, integers inside, and next to no operation."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, integers):
        self = torch.Tensor._make_wrapper_subclass(cls, integers.shape, dtype=torch.float32)
        self.integers = integers
        return self

    def __tensor_flatten__(self):
        return ['integers'], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten.detach.default:
            raise NotImplementedError(func)
        return cls(args[0].integers)
