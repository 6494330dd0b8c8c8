"""Train a small diffusion transformer from scratch on easy-VQA's shapes, and check that it draws the colour named.

python examples/diffusion_shapes.py path/to/easy-vqa/train.parquet

It first builds an SD3 pipeline in miniature: a VAE that it fits here, random text encoders, and a transformer that
has a config and no weights.
"""

import io
import sys
import tempfile
from pathlib import Path

import diffusers
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
import torch
import transformers
from PIL import Image

import skylift

SIZE, TOKENS = 16, 4
COLOURS = ["red", "green", "blue", "black", "gray", "teal", "brown", "yellow"]


def captioned(file):
    """One row for each image about whose colour the file asks."""
    rows = {row["image"]["bytes"]: row["answer"] for row in pq.read_table(file).to_pylist() if row["answer"] in COLOURS}
    return [{"image": image, "caption": f"a {colour} shape"} for image, colour in rows.items()]


def pixels_of(row):
    return np.asarray(Image.open(io.BytesIO(row["image"])).convert("RGB").resize((SIZE, SIZE))) / 255


def shape_colour(pixels):
    """The mean of the four pixels that differ most from the background."""
    flat = pixels.reshape(-1, 3)
    background = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), axis=0)
    return flat[np.linalg.norm(flat - background, axis=1).argsort()[-4:]].mean(axis=0)


def fitted_vae(images):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = diffusers.AutoencoderKL(
        **blocks, block_out_channels=[24, 24], norm_num_groups=1, mid_block_add_attention=False
    )
    optimizer = torch.optim.Adam(vae.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=500)
    for step in range(500):
        # Several shapes in one picture, in other colours too: there is little colour to learn from otherwise.
        layers = [images[torch.randint(len(images), (16,))][:, torch.randperm(3)] for _ in range(1 + step % 8)]
        batch = torch.stack(layers).amin(dim=0)
        (vae.decode(vae.encode(batch).latent_dist.sample()).sample - batch).square().mean().backward()
        optimizer.step(), optimizer.zero_grad(), schedule.step()
    latents = vae.encode(images[:256]).latent_dist.mean
    vae.register_to_config(shift_factor=latents.mean().item(), scaling_factor=1 / latents.std().item())
    return vae


def save_pipeline(folder, images, vocabulary=("a", "shape", *COLOURS, ".")):
    """The last word of the vocabulary is the padding."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(vocabulary)}, "."))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token=".", model_max_length=TOKENS)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "projection_dim": 16, "num_hidden_layers": 1}
    sizes |= {"vocab_size": len(vocabulary), "bos_token_id": 0, "eos_token_id": len(vocabulary) - 1}
    text = transformers.CLIPTextConfig(num_attention_heads=1, **sizes)
    first, second = (transformers.CLIPTextModelWithProjection(text) for _ in range(2))
    for encoder in (first, second):  # so that words differ as much as they do to a trained one
        torch.nn.init.normal_(encoder.get_input_embeddings().weight)
    sizes = {
        "joint_attention_dim": 32,
        "pooled_projection_dim": 32,
        "caption_projection_dim": 64,
        "pos_embed_max_size": 4,
    }
    sizes |= {"num_layers": 3, "num_attention_heads": 4, "attention_head_dim": 16, "in_channels": 4, "out_channels": 4}
    model, scheduler = diffusers.SD3Transformer2DModel(SIZE // 2, **sizes), diffusers.FlowMatchEulerDiscreteScheduler()
    parts = model, scheduler, fitted_vae(images), first, tokenizer, second, tokenizer, None, None
    diffusers.StableDiffusion3Pipeline(*parts).save_pretrained(folder)
    next(folder.glob("transformer/*.safetensors")).unlink()


def main(file, folder):
    torch.manual_seed(0)
    rows = captioned(file)
    images = np.stack([pixels_of(row) for row in rows])
    pq.write_table(pa.Table.from_pylist(rows), folder / "shapes.parquet")
    save_pipeline(folder / "start", torch.from_numpy(images).float().permute(0, 3, 1, 2) * 2 - 1)
    options = skylift.DiffusionConfig(resolution=SIZE, text_length=TOKENS, ema=0.99)
    paths = {"model": str(folder / "start"), "data": str(folder / "shapes.parquet"), "output": str(folder / "run")}
    model = skylift.train(
        skylift.Config(method="diffusion", steps=700, batch_size=32, lr=3e-3, diffusion=options, **paths)
    )

    names = np.array([row["caption"].split()[1] for row in rows])
    seen = np.stack([shape_colour(image) for image in images])
    typical = np.stack([np.median(seen[names == colour], axis=0) for colour in COLOURS])

    def named(pixels):
        return COLOURS[np.linalg.norm(typical - shape_colour(pixels), axis=1).argmin()]

    print(
        f"The check names {np.mean([named(x) == name for x, name in zip(images, names, strict=True)]):.0%} of the data."
    )
    pipeline = diffusers.DiffusionPipeline.from_pretrained(model, text_encoder_3=None, tokenizer_3=None)
    wanted = [colour for colour in COLOURS for _ in range(16)]
    options = {"guidance_scale": 3.0, "num_inference_steps": 20, "max_sequence_length": TOKENS, "output_type": "np"}
    drawn = pipeline([f"a {colour} shape" for colour in wanted], **options).images
    right = sum(named(pixels) == colour for pixels, colour in zip(drawn, wanted, strict=True))
    print(
        f"{right} of {len(wanted)} pictures have the colour that their prompt names. Chance is one in {len(COLOURS)}."
    )
    sheet = drawn.reshape(len(COLOURS), 16, SIZE, SIZE, 3).transpose(0, 2, 1, 3, 4).reshape(-1, 16 * SIZE, 3)
    Image.fromarray((sheet * 255).astype(np.uint8)).save(folder / "drawn.png")
    print(f"They are in {folder / 'drawn.png'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(tempfile.mkdtemp(prefix="skylift-shapes-")))
