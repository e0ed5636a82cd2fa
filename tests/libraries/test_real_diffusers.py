"""Accelerate's checkpoints beside the final pipeline, as diffusers' scripts leave them. No scores."""

import diffusers
import torch
from accelerate import Accelerator
from saves import Save, check_average, weights_of


def write(run):
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=4, num_layers=1, sample_size=4, num_embeds_ada_norm=3
    )
    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.02))

    def save_as_diffusers(models, weights, folder):
        models[0].save_pretrained(f"{folder}/transformer")
        weights.clear()

    accelerator.register_save_state_pre_hook(save_as_diffusers)
    saves = []
    for step in range(1, 18):
        noise = torch.randn(2, 4, 4, 4)
        predicted = model(noise, torch.tensor([1, 7]), torch.tensor([0, 1])).sample
        accelerator.backward((predicted - noise).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            saves.append(Save(run / f"checkpoint-{step}", weights_of(model), step))
            accelerator.save_state(saves[-1].path)
    vae = diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2)
    diffusers.DiTPipeline(model, vae, diffusers.DDIMScheduler()).save_pretrained(run)
    return saves


def load(path):
    return diffusers.DiTTransformer2DModel.from_pretrained(path, subfolder="transformer").state_dict()


def test_the_last_two_load_as_their_mean(tmp_path):
    saves = write(tmp_path / "run")
    check_average("run", "out", load, saves[-2:], last=2)
