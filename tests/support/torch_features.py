"""What the older supported versions of torch lack, and a test would need."""

import torch

FSDP_ON_THE_CPU = hasattr(torch.cpu.Stream, "record_event")
