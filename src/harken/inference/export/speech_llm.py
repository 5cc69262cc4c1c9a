"""A fine-tuned Qwen3-ASR or Granite Speech as a folder that plain transformers loads."""

from pathlib import Path

from harken.inference.export.base import require_agreement, trial_clips
from harken.models.speech_llm import SpeechLlmModel
from harken.pretrained.lora import merge_adapters
from harken.pretrained.source import Pretrained
from harken.pretrained.speech_llm import AUDIO, PROMPT, SETTINGS_KEY
from harken.sequences import Padded

_TRIAL_PROMPT = "Write it down."
_TRIAL_POSITIONS = 32  # They reach back into the speech. What follows the chat is all but certain.


def export_speech_llm(model: SpeechLlmModel, folder: Path) -> str:
    """The check goes through the folder's own processor, so it covers the features and the chat's tokens."""
    encoder, llm, spec = model.encoder, model.llm, model.spec
    clips, template = trial_clips(encoder), spec.template or spec.read_template()
    audio = encoder.project(model.projector, encoder(Padded.from_rows(clips)))
    states = llm.states(Padded.from_rows([model.request(row, _TRIAL_PROMPT) for row in audio.rows()]))
    expected = [llm.logits(row[-_TRIAL_POSITIONS:]).log_softmax(-1) for row in states.rows()]

    merge_adapters(model)
    setattr(llm.network.model, encoder.encoder_name, encoder.network)
    setattr(llm.network.model, encoder.projector_name, model.projector)
    settings = {"prompt": spec.prompt, "language": spec.language, "template": template}
    setattr(llm.network.config, SETTINGS_KEY, settings | model.learned_settings())
    # Saving undoes the renamings of loading, and those for Granite's adapter would garble the names.
    llm.network._weight_conversions = None
    llm.network.save_pretrained(folder)
    spec.read("AutoProcessor").save_pretrained(folder)

    exported = Pretrained(source=str(folder))
    network, processor = exported.read_model("AutoModelForMultimodalLM"), exported.read("AutoProcessor")
    text = template.replace(AUDIO, processor.audio_token).replace(PROMPT, _TRIAL_PROMPT)
    inputs = (processor(text=text, audio=clip.numpy(), return_tensors="pt") for clip in clips)
    found = [network(**each, logits_to_keep=_TRIAL_POSITIONS).logits[0].log_softmax(-1) for each in inputs]
    return require_agreement(found, expected)
