"""Clips, and tiny models of them."""

import numpy as np
import onnx
import soundfile
import torch
import transformers
from torch import nn

PITCHES = {"high": 1900, "low": 300, "middle": 900}


def tone(pitch, seconds, rate, seed=0):
    """The same sound at any rate: a few partials, which fade in and out."""
    rng = np.random.default_rng(seed)
    times = np.arange(round(seconds * rate)) / rate
    partials = [
        size * np.sin(2 * np.pi * pitch * rng.uniform(0.8, 1.2) * times + rng.uniform(0, 6))
        for size in rng.uniform(0.05, 0.2, 3)
    ]
    return (sum(partials) * np.sin(np.pi * times / seconds) ** 2).astype(np.float32)


def noisy_tones(lengths, rate, seed=0):
    rng = np.random.default_rng(seed)
    return [
        tone(rng.uniform(200, 3000), n / rate, rate, seed) + rng.normal(0.01, 0.02, n).astype("f")
        for n in lengths
    ]


def write_folder(folder, each, seed=0, rate=8000):
    """Clips of up to 0.25 s, in a subfolder for each pitch."""
    rng = np.random.default_rng(seed)
    for name, pitch in PITCHES.items():
        (folder / name).mkdir(parents=True)
        for number in range(each):
            clip = tone(pitch, rng.uniform(0.1, 0.25), rate, rng.integers(2**31))
            soundfile.write(folder / name / f"{number}.wav", clip, rate)
    return folder


class Spectrogram(nn.Module):
    """Calls torch.stft as torchaudio's transform does, on any leading axes, with its defaults."""

    def __init__(self, size=400, window=400, hop=200):
        super().__init__()
        self.sizes = {"n_fft": size, "win_length": window, "hop_length": hop}
        self.register_buffer("window", torch.hann_window(window), persistent=False)

    def forward(self, waveform):
        leading = waveform.size()[:-1]
        spectrum = torch.stft(
            input=waveform.reshape(-1, waveform.size(-1)),
            window=self.window,
            center=True,
            pad_mode="reflect",
            normalized=False,
            onesided=True,
            return_complex=True,
            **self.sizes,
        )
        return spectrum.reshape(leading + spectrum.shape[-2:]).abs().pow(2.0)


class Listener(nn.Module):
    """Takes waveforms of any length."""

    def __init__(self, **sizes):
        super().__init__()
        torch.manual_seed(0)
        self.spectrogram = Spectrogram(**sizes)
        bins = self.spectrogram.sizes["n_fft"] // 2 + 1
        self.register_buffer("bands", torch.eye(20)[torch.arange(bins) * 20 // bins])
        self.frames = nn.Sequential(nn.Conv1d(20, 24, 3, padding=1), nn.ReLU(), nn.Dropout(0.1))
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(24, 3))

    def forward(self, waveform):
        mels = (self.spectrogram(waveform).transpose(-1, -2) @ self.bands).transpose(-1, -2)
        decibels = 10 * torch.log10(mels.clamp(min=1e-6))
        return self.head(self.frames(decibels / 20).mean(dim=-1))


def trained_listener():
    """Tells the pitches apart, in 0.25 s at 8 kHz."""
    clips = [
        np.pad(clip := tone(pitch, 0.1 + 0.015 * seed, 8000, seed), (0, 2000 - len(clip)))
        for pitch in PITCHES.values()
        for seed in range(10)
    ]
    model, truth = Listener(), torch.arange(3).repeat_interleave(10)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(torch.tensor(np.array(clips))), truth).backward()
        optimiser.step()
    return model.eval()


_SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "initializer_range": 0.3,
    "num_labels": 3,
}


def waveform_classifier(architecture="wav2vec2", **changes):
    """With wav2vec2's own window of 400 samples and step of 320, in fewer layers."""
    torch.manual_seed(0)
    front = {"conv_dim": (8, 8), "conv_kernel": (80, 9), "conv_stride": (40, 8)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    sizes = _SIZES | front | positions | {"classifier_proj_size": 12, "layerdrop": 0.9}
    config = transformers.AutoConfig.for_model(architecture, **sizes | changes)
    model = transformers.AutoModelForAudioClassification.from_config(config).eval()
    return model, transformers.Wav2Vec2FeatureExtractor()


def spectrogram_classifier():
    torch.manual_seed(0)
    sizes = {"num_mel_bins": 128, "max_length": 48}
    config = transformers.ASTConfig(**_SIZES, **sizes, hidden_dropout_prob=0.1)
    model = transformers.ASTForAudioClassification(config).eval()
    return model, transformers.ASTFeatureExtractor(**sizes)


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def level_meter(path, shape="batch, samples", mask=False):
    """An ONNX file whose two logits are a clip's mean square and the sum of its samples or mask."""
    masks = f", int32[{shape}] attention_mask" if mask else ""
    text = f"""
        <ir_version: 10, opset_import: ["": 18]>
        meter (float[{shape}] waveform{masks}) => (float[batch, 2] logits)
        <int64[1] axes = {{1}}, float[2, 2] weights = {{1, 0, 0, 1}}> {{
            flat = Flatten(waveform)
            squares = Mul(flat, flat)
            power = ReduceMean(squares, axes)
            summed = Cast<to = 1>({"attention_mask" if mask else "flat"})
            total = ReduceSum(summed, axes)
            both = Concat<axis = 1>(power, total)
            logits = MatMul(both, weights)
        }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path
