"""Let PyPI's torchvision, installed in FOLDER, be imported beside a CPU build of torch.

    python scripts/torchvision_on_cpu.py FOLDER

Its compiled operators (NMS, RoIAlign, image decoders) link to CUDA's libraries, and torchvision does without them
everywhere but in one module, which describes their output shapes to torch.compile. This empties that module. The
transforms, which are all that transformers' processors use, are Python on torch's own operators, and stay as they are.
"""

import sys
from pathlib import Path

import torch

if torch.version.cuda is None and sys.platform == "linux":
    Path(sys.argv[1], "torchvision", "_meta_registrations.py").write_text("")
