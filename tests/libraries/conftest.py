"""The real libraries write a run, and load its average. `make test-frameworks` installs them and runs this.

Each module has `write(run)`, which trains and returns what was saved, and `load(path)`, which gives the
weights that the library's own loader finds. Most scores are fixed, so that the best are not the newest.
"""

import importlib
import os
import sys
from unittest.mock import MagicMock

os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
}

# PyPI's torchvision and torchaudio are CUDA builds, whose operators do not load beside a CPU torch.
sys.modules["torchvision._meta_registrations"] = MagicMock()
sys.modules["torchaudio._extension"] = MagicMock(_IS_TORCHAUDIO_EXT_AVAILABLE=False)

# ESPnet imports its text front ends, and NeMo its telemetry, whether or not it uses them.
for unused in ("espnet2.text.phoneme_tokenizer", "jaconv", "tacotron_cleaner", "tacotron_cleaner.cleaners"):
    sys.modules[unused] = MagicMock()
sys.modules["nemo.lightning.one_logger_callback"] = MagicMock()
importlib.import_module("lightning.pytorch.loggers").NeptuneLogger = MagicMock
