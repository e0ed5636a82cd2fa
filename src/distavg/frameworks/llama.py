"""Meta's Llama code."""

from distavg.frameworks.base import Framework

FRAMEWORK = Framework("Llama", piece_files=(r"consolidated\.\d+",), rank_prefixes=(r"consolidated\.",))
