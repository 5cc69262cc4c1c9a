"""Times one peer's Conformer-CTC: features, forward pass, CTC, backward pass and AdamW. Prints JSON.

    $PEERS_DIR/PEER/bin/python scripts/peers/step.py PEER

install.sh makes the environments. The peer `gemm` measures the machine's rate of matrix products.
Each peer has `encode`, which gives (rows, time, dim) and lengths, and `loss`.
"""

import argparse
import json
import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from workload import DROPOUT, KERNEL, MELS, NUM_CLASSES, RATE, Workload, add_arguments, median_seconds

os.environ.update(
    WANDB_MODE="disabled",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    OTEL_SDK_DISABLED="true",
    DO_NOT_TRACK="1",
)
os.environ.pop("RANK", None)  # NeMo turns its telemetry on when RANK is 0.


class Nemo(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        from nemo.collections.asr.models import EncDecCTCModel
        from omegaconf import OmegaConf

        pkg = "nemo.collections.asr.modules."
        vocabulary = [chr(0x100 + i) for i in range(NUM_CLASSES - 1)]
        self.model = EncDecCTCModel(
            OmegaConf.create(
                {
                    "sample_rate": RATE,
                    "labels": vocabulary,
                    "preprocessor": {
                        "_target_": pkg + "AudioToMelSpectrogramPreprocessor",
                        "features": MELS,
                        "n_fft": 512,
                        "window_size": 0.025,
                        "window_stride": 0.01,
                        "normalize": "per_feature",
                        "pad_to": 0,
                    },
                    "encoder": {
                        "_target_": pkg + "ConformerEncoder",
                        "feat_in": MELS,
                        "n_layers": work.layers,
                        "d_model": work.dim,
                        "n_heads": work.heads,
                        "conv_kernel_size": KERNEL,
                        "subsampling": "striding",
                        "subsampling_factor": 4,
                        "subsampling_conv_channels": work.dim,
                        "self_attention_model": "rel_pos",
                        "dropout": DROPOUT,
                        "dropout_pre_encoder": DROPOUT,
                        "dropout_emb": 0.0,
                        "dropout_att": DROPOUT,
                        "use_pytorch_sdpa": False,
                    },
                    "decoder": {
                        "_target_": pkg + "ConvASRDecoder",
                        "feat_in": work.dim,
                        "num_classes": len(vocabulary),
                        "vocabulary": vocabulary,
                    },
                }
            )
        )

    def encode(self, wav: Tensor, lens: Tensor) -> tuple[Tensor, Tensor]:
        feats, n = self.model.preprocessor(input_signal=wav, length=lens)
        out, n = self.model.encoder(audio_signal=feats, length=n)
        return out.transpose(1, 2), n

    def loss(self, wav: Tensor, lens: Tensor, tokens: Tensor, token_lens: Tensor) -> Tensor:
        logp, n, _ = self.model(input_signal=wav, input_signal_length=lens)
        return self.model.loss(log_probs=logp, targets=tokens, input_lengths=n, target_lengths=token_lens)


class Espnet(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        from espnet2.asr.ctc import CTC
        from espnet2.asr.encoder.conformer_encoder import ConformerEncoder
        from espnet2.asr.espnet_model import ESPnetASRModel
        from espnet2.asr.frontend.default import DefaultFrontend
        from espnet2.layers.utterance_mvn import UtteranceMVN

        encoder = ConformerEncoder(
            MELS,
            work.dim,
            work.heads,
            4 * work.dim,
            work.layers,
            dropout_rate=DROPOUT,
            positional_dropout_rate=DROPOUT,
            attention_dropout_rate=DROPOUT,
            input_layer="conv2d",
            macaron_style=True,
            rel_pos_type="latest",
            pos_enc_layer_type="rel_pos",
            selfattention_layer_type="rel_selfattn",
            cnn_module_kernel=KERNEL,
        )
        self.model = ESPnetASRModel(
            vocab_size=NUM_CLASSES,
            token_list=["<blank>", *map(str, range(1, NUM_CLASSES))],
            frontend=DefaultFrontend(n_fft=512, win_length=400, hop_length=160, n_mels=MELS),
            specaug=None,
            normalize=UtteranceMVN(),
            preencoder=None,
            encoder=encoder,
            postencoder=None,
            decoder=None,
            ctc=CTC(NUM_CLASSES, work.dim),
            joint_network=None,
            ctc_weight=1.0,
            report_cer=False,
            report_wer=False,
        )

    def encode(self, wav: Tensor, lens: Tensor) -> tuple[Tensor, Tensor]:
        return self.model.encode(wav, lens)

    def loss(self, wav: Tensor, lens: Tensor, tokens: Tensor, token_lens: Tensor) -> Tensor:
        return self.model(wav, lens, tokens.masked_fill(tokens == 0, -1), token_lens)[0].sum()


class Speechbrain(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        from speechbrain.lobes.features import Fbank
        from speechbrain.lobes.models.convolution import ConvolutionFrontEnd
        from speechbrain.lobes.models.transformer.TransformerASR import TransformerASR
        from speechbrain.nnet.losses import ctc_loss
        from speechbrain.processing.features import InputNormalization

        self.fbank = Fbank(sample_rate=RATE, n_fft=512, n_mels=MELS, win_length=25)
        self.norm = InputNormalization(norm_type="global")
        self.cnn = ConvolutionFrontEnd(
            (8, 10, MELS),
            num_blocks=2,
            num_layers_per_block=1,
            out_channels=(work.dim, work.dim),
            kernel_sizes=(3, 3),
            strides=(2, 2),
            residuals=(False, False),
        )
        self.encoder = TransformerASR(
            NUM_CLASSES,
            work.dim * MELS // 4,
            d_model=work.dim,
            nhead=work.heads,
            num_encoder_layers=work.layers,
            num_decoder_layers=0,
            d_ffn=4 * work.dim,
            dropout=DROPOUT,
            activation=nn.SiLU,
            encoder_module="conformer",
            kernel_size=KERNEL,
            attention_type="RelPosMHAXL",
            normalize_before=True,
            causal=False,
        )
        self.head, self.ctc = nn.Linear(work.dim, NUM_CLASSES), ctc_loss

    def encode(self, wav: Tensor, lens: Tensor) -> tuple[Tensor, Tensor]:
        rel = lens / wav.shape[1]  # SpeechBrain passes lengths as fractions of the longest
        out = self.encoder.encode(self.cnn(self.norm(self.fbank(wav), rel)), rel)
        return out, (rel * out.shape[1]).round().long()

    def loss(self, wav: Tensor, lens: Tensor, tokens: Tensor, token_lens: Tensor) -> Tensor:
        logp = self.head(self.encode(wav, lens)[0]).log_softmax(-1)
        return self.ctc(logp, tokens, lens / wav.shape[1], token_lens / tokens.shape[1], 0, "batchmean")


class Transformers(nn.Module):
    """ParakeetForCTC. Not like for like: its second subsampling conv is depthwise-separable."""

    def __init__(self, work: Workload) -> None:
        super().__init__()
        from transformers import ParakeetCTCConfig, ParakeetFeatureExtractor, ParakeetForCTC

        self.extract, self.extracted = ParakeetFeatureExtractor(feature_size=MELS), None
        self.model = ParakeetForCTC(
            ParakeetCTCConfig(
                vocab_size=NUM_CLASSES,
                pad_token_id=0,
                encoder_config={
                    "hidden_size": work.dim,
                    "num_hidden_layers": work.layers,
                    "num_attention_heads": work.heads,
                    "intermediate_size": 4 * work.dim,
                    "conv_kernel_size": KERNEL,
                    "subsampling_factor": 4,
                    "subsampling_conv_channels": work.dim,
                    "num_mel_bins": MELS,
                    "dropout": DROPOUT,
                    "activation_dropout": DROPOUT,
                    "attention_dropout": DROPOUT,
                    "layerdrop": 0.0,
                },
            )
        )

    def features(self, wav: Tensor, lens: Tensor) -> Any:
        """Beside a GPU, a loader's workers would make them, so only the first call does."""
        if self.extracted is None or wav.is_cpu:
            clips = [w[:n] for w, n in zip(wav.cpu(), lens.tolist(), strict=True)]
            self.extracted = self.extract(clips, sampling_rate=RATE, return_tensors="pt").to(wav.device)
        return self.extracted

    def encode(self, wav: Tensor, lens: Tensor) -> tuple[Tensor, Tensor]:
        out = self.model.encoder(**self.features(wav, lens))
        return out.last_hidden_state, out.attention_mask.sum(-1)

    def loss(self, wav: Tensor, lens: Tensor, tokens: Tensor, token_lens: Tensor) -> Tensor:
        return self.model(**self.features(wav, lens), labels=tokens).loss


class Torchaudio(nn.Module):
    """Not like for like: no positional term at all. The subsampler, head and loss here are ours."""

    def __init__(self, work: Workload) -> None:
        super().__init__()
        import torchaudio

        self.mel = torchaudio.transforms.MelSpectrogram(RATE, 512, 400, 160, n_mels=MELS)
        self.cnn = nn.Sequential(
            nn.Conv2d(1, work.dim, 3, 2), nn.ReLU(), nn.Conv2d(work.dim, work.dim, 3, 2), nn.ReLU()
        )
        self.proj, self.head = (
            nn.Linear(work.dim * (MELS // 4 - 1), work.dim),
            nn.Linear(work.dim, NUM_CLASSES),
        )
        self.encoder = torchaudio.models.Conformer(
            work.dim, work.heads, 4 * work.dim, work.layers, KERNEL, dropout=DROPOUT
        )

    def encode(self, wav: Tensor, lens: Tensor) -> tuple[Tensor, Tensor]:
        x = self.cnn((self.mel(wav) + 1e-6).log().transpose(1, 2)[:, None])
        return self.encoder(self.proj(x.transpose(1, 2).flatten(2)), (lens // 160 // 2 - 1) // 2)

    def loss(self, wav: Tensor, lens: Tensor, tokens: Tensor, token_lens: Tensor) -> Tensor:
        out, n = self.encode(wav, lens)
        return nn.functional.ctc_loss(self.head(out).log_softmax(-1).transpose(0, 1), tokens, n, token_lens)


PEERS = {
    "nemo": Nemo,
    "espnet": Espnet,
    "speechbrain": Speechbrain,
    "transformers": Transformers,
    "torchaudio": Torchaudio,
}


def measure(name: str, work: Workload) -> dict[str, Any]:
    if name == "gemm":
        size = 2048 if work.device == "cpu" else 8192
        left, right = torch.randn(2, size, size, device=work.device, dtype=work.dtype)
        return {"gflops": round(2 * size**3 / median_seconds(lambda: left @ right, 15) / 1e9, 1)}
    peer = PEERS[name](work).to(work.device).train()
    optimizer = torch.optim.AdamW(peer.parameters(), lr=1e-4, fused=work.device == "cuda" or None)
    batch = [
        tensor.to(work.device)
        for rows in work.clips_and_texts()
        for tensor in (pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows]))
    ]

    def step() -> None:
        optimizer.zero_grad()
        with work.precision():
            loss = peer.loss(*batch)
        loss.backward()
        optimizer.step()

    return work.measure(peer, step, lambda: peer.encode(*batch[:2]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer", choices=[*PEERS, "gemm"])
    add_arguments(parser)
    arguments = parser.parse_args()
    print(json.dumps(measure(arguments.peer, Workload.start(arguments))))
