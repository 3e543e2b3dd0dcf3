"""Train a small network on spoken digits, export it, and measure the bundle on the clips' files.

python bench/spoken_digits.py DATA runs/digits
"""

import argparse
import json
import tarfile
from pathlib import Path

import numpy as np
import soundfile
import torch
from scipy.signal import resample_poly
from sklearn.metrics import roc_auc_score
from torch import nn
from torchmetrics.functional.classification import multiclass_calibration_error

import edgeuq
from edgeuq.calibration import calibrate
from edgeuq.export import export
from edgeuq.fit import fit_novelty

RATE, WINDOW, HOP, BANDS = 8000, 256, 128, 32
EPOCHS, BATCH = 25, 32
MAX_ERROR = 0.05


class LogMel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        mels = np.log1p(np.fft.rfftfreq(WINDOW, 1 / RATE) / 700)
        edges = np.linspace(*np.log1p(np.array([60, 3600]) / 700), BANDS + 2)
        bands = [np.interp(mels, edges[at : at + 3], [0, 1, 0]) for at in range(BANDS)]
        self.register_buffer("bands", torch.tensor(np.array(bands).T, dtype=torch.float32))
        self.register_buffer("window", torch.hann_window(WINDOW))

    def forward(self, waveform: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(waveform, WINDOW, HOP, window=self.window, return_complex=True)
        power = spectrum.abs().pow(2).transpose(1, 2)
        return torch.log(power @ self.bands + 1e-6).unsqueeze(1)


def network(width: int = 1) -> nn.Sequential:
    def block(before: int, after: int) -> list[nn.Module]:
        before, after = before * width if before > 1 else 1, after * width
        return [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]

    return nn.Sequential(
        *(LogMel(), nn.BatchNorm2d(1)),
        *(*block(1, 16), nn.MaxPool2d(2), *block(16, 32), nn.MaxPool2d(2)),
        *(*block(32, 48), nn.MaxPool2d(2), *block(48, 64)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(64 * width, 10)),
    )


def listed(folder: Path) -> tuple[list[Path], np.ndarray]:
    paths = sorted(folder.glob("*/*.wav"))
    return paths, np.array([int(path.parent.name) for path in paths])


def waveforms(paths: list[Path]) -> torch.Tensor:
    """One second each, cut or filled with zeros."""
    clips = [soundfile.read(path, RATE, dtype="float32", fill_value=0)[0] for path in paths]
    return torch.tensor(np.array(clips))


def train(folder: Path, width: int = 1, epochs: int = EPOCHS) -> nn.Module:
    torch.manual_seed(0)
    paths, digits = listed(folder)
    clips, truth, model = waveforms(paths), torch.tensor(digits), network(width)
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    steps = epochs * -(-len(clips) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps)
    for _ in range(epochs):
        for batch in torch.randperm(len(clips)).split(BATCH):
            gains = 2 ** torch.empty(len(batch), 1).uniform_(-2, 2)
            delayed = nn.functional.pad(clips[batch], (int(torch.randint(800, ())), 0))[:, :RATE]
            loss = nn.functional.cross_entropy(model(gains * delayed), truth[batch])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
    return model


def parity(model: nn.Module, predictor: edgeuq.Predictor, paths: list[Path]) -> float:
    with torch.no_grad():
        expected = model(waveforms(paths)).softmax(dim=1).numpy()
    return float(np.abs(predictor.score(paths, raw=True).probabilities - expected).max())


def labels_kept(predictor: edgeuq.Predictor, paths: list[Path], folder: Path) -> dict[str, float]:
    """SciPy does the resampling, so that the way there and the way back are not one library's."""
    forms = {
        "flac": lambda clip: (clip, RATE),
        "stereo.wav": lambda clip: (np.column_stack([clip, clip]), RATE),
        "44100.wav": lambda clip: (resample_poly(clip, 441, 80).clip(-1, 1), 44100),
        "ogg": lambda clip: (clip, RATE),
        "mp3": lambda clip: (clip, RATE),
    }
    folder.mkdir(exist_ok=True)
    before, kept = predictor.score(paths).prediction, {}
    for form, convert in forms.items():
        copies = [folder / f"{at}.{form}" for at in range(len(paths))]
        for path, copy in zip(paths, copies, strict=True):
            soundfile.write(copy, *convert(soundfile.read(path)[0]))
        kept[form] = float(np.mean(predictor.score(copies).prediction == before))
    return kept


def quality(predictor: edgeuq.Predictor, folder: Path) -> dict[str, float]:
    paths, digits = listed(folder)
    scores = predictor.score(paths, max_error=MAX_ERROR)
    wrong = scores.probabilities.argmax(axis=1) != digits

    def ece(probabilities: np.ndarray) -> float:
        return float(multiclass_calibration_error(*map(torch.tensor, (probabilities, digits)), 10))

    return {
        "clips": len(paths),
        "accuracy": 1 - float(wrong.mean()),
        "raw_ece": ece(predictor.score(paths, raw=True).probabilities),
        "ece": ece(scores.probabilities),
        "deferred": float(scores.defer.mean()),
        "error_of_the_rest": float(wrong[~scores.defer].mean()),
    }


def not_speech(count: int = 100) -> dict[str, list[np.ndarray]]:
    """Of the lengths that the digits have. Silence is zeros, or a microphone's faint hiss."""
    rng = np.random.default_rng(0)

    def noise(quietest: float, loudest: float, slope: float) -> np.ndarray:
        length = int(rng.uniform(0.25, 1) * RATE)
        spectrum = np.fft.rfft(rng.standard_normal(length))
        clip = np.fft.irfft(spectrum / np.arange(1, len(spectrum) + 1) ** slope, length)
        return (clip / clip.std() * 10 ** (rng.uniform(quietest, loudest) / 20)).clip(-1, 1)

    return {
        "zeros": [np.zeros(RATE)],
        "hiss": [noise(-90, -65, 0) for _ in range(count)],
        "white_noise": [noise(-50, -10, 0) for _ in range(count)],
        "pink_noise": [noise(-50, -10, 0.5) for _ in range(count)],
    }


def novelty(predictor: edgeuq.Predictor, clips: Path) -> dict[str, dict[str, float]]:
    known = predictor.score(listed(clips / "test")[0])
    others = {name: predictor.score(each, sample_rate=RATE) for name, each in not_speech().items()}
    others["new_speaker"] = predictor.score(listed(clips / "new_speaker")[0])
    return {
        name: {
            measure: roc_auc_score(
                np.arange(len(known) + len(novel)) >= len(known),
                np.concatenate([getattr(known, measure), getattr(novel, measure)]),
            )
            for measure in ("novelty", "least_confidence")
        }
        for name, novel in others.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("work", type=Path, help="for clips, weights and the bundle")
    arguments = parser.parse_args()
    clips, weights, bundle = (arguments.work / n for n in ("clips", "digits.pt", "digits.edgeuq"))
    if not clips.exists():
        with tarfile.open(arguments.data / "spoken_digits/clips.tar.gz") as archive:
            archive.extractall(clips, filter="data")
    if not weights.exists():
        torch.save(train(clips / "train").state_dict(), weights)
    model = network().eval()
    model.load_state_dict(torch.load(weights))

    export(model, bundle, force=True, preprocess={"sample_rate": RATE, "seconds": 1})
    fit_novelty(clips / "train", bundle)
    calibrate(clips / "validation", bundle)
    predictor, test = edgeuq.load(bundle), listed(clips / "test")[0]
    figures = {
        "largest_difference_from_pytorch": parity(model, predictor, test),
        "labels_kept": labels_kept(predictor, test, arguments.work / "converted"),
        **{split: quality(predictor, clips / split) for split in ("test", "new_speaker")},
        "auroc": novelty(predictor, clips),
    }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
