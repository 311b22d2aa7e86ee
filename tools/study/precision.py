"""Whether to train in bfloat16, which a processor without it runs many times slower."""

import torch

HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()
