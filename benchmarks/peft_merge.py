"""PEFT's own way to merge the mean of several adapters into their base.

peft_merge.py BASE OUTPUT ADAPTER...
"""

import sys

import peft
import transformers


def main(base: str, output: str, *adapters: str) -> None:
    names = [f"adapter_{number}" for number in range(len(adapters))]
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16")
    model = peft.PeftModel.from_pretrained(model, adapters[0], names[0])
    for adapter, name in zip(adapters[1:], names[1:], strict=True):
        model.load_adapter(adapter, name)
    model.add_weighted_adapter(names, [1 / len(names)] * len(names), "mean", combination_type="cat")
    model.merge_and_unload(adapter_names=["mean"]).save_pretrained(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
