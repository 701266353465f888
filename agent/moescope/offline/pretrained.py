"""A transformers model by name, for the commands that run one themselves."""

from __future__ import annotations

import re
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from moescope.errors import MoescopeError, printable

if TYPE_CHECKING:
    from moescope.formats.prompts import Prompt

# Some chat templates write today's date, which would give the same prompts other tokens tomorrow.
_TEMPLATE_DATE = datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(?P<format>[^'"]*)\1\s*\)""")


class Checkpoint(NamedTuple):
    model: Any
    tokenizer: Any
    has_head: bool  # False if its output means nothing: the files hold no language-model head, or layers are left out.


def load_pretrained(name: str, dtype: str = "auto", device: str | None = None) -> tuple[Any, Any]:
    return load_checkpoint(name, dtype, device)[:2]


def load_checkpoint(name: str, dtype: str = "auto", device: str | None = None, layers: int | None = None) -> Checkpoint:
    """The model and its tokenizer, from the Hugging Face Hub or a folder. No code that comes with a model is run.

    Without a `device`, a GPU is used if there is one; "auto" spreads the model over all of them.
    On a CPU the `dtype` "auto" is float32, which is the fastest there. With `layers`, only the first ones are loaded.
    """
    try:
        import torch
        import transformers
    except ImportError:
        raise MoescopeError(
            "running a model needs torch and transformers; run `pip install '.[transformers]'` in moescope's checkout"
        ) from None
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    dtype = "float32" if (dtype, device) == ("auto", "cpu") else dtype
    transformers.logging.disable_progress_bar()
    try:
        spread = "auto" if device == "auto" else None
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        verbosity = transformers.logging.get_verbosity()
        if shortened := layers is not None and _shorten(config.get_text_config(), layers):
            transformers.logging.set_verbosity_error()  # It would list every weight that is left out.
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=dtype, trust_remote_code=False, device_map=spread, output_loading_info=True
        )
        transformers.logging.set_verbosity(verbosity)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        head = model.get_output_embeddings()
        made_up = any(
            module is head and f"{path}.weight" in loading["missing_keys"] for path, module in model.named_modules()
        )
        return Checkpoint((model if spread else model.to(device)).eval(), tokenizer, not made_up and not shortened)
    except Exception as error:  # transformers, the Hub's client and torch each have errors of their own
        raise MoescopeError(printable(f"cannot load the model {name}: {_first_line(error)}")) from None


def encode(tokenizer: Any, prompt: Prompt, max_tokens: int) -> list[int]:
    """The prompt's first `max_tokens` token ids. Messages go through the model's chat template, as in a server."""
    if isinstance(prompt, str):
        return list(tokenizer(prompt, verbose=False)["input_ids"][:max_tokens])
    if not tokenizer.chat_template:
        raise MoescopeError("the model has no chat template; give plain prompts in place of messages")
    try:
        asks = prompt[-1]["role"] != "assistant"
        template = _TODAY.sub(lambda call: repr(_TEMPLATE_DATE.strftime(call["format"])), tokenizer.get_chat_template())
        text = tokenizer.apply_chat_template(prompt, chat_template=template, tokenize=False, add_generation_prompt=asks)
    except Exception as error:  # templates raise what they like
        raise MoescopeError(printable(f"the model's chat template refuses a prompt: {_first_line(error)}")) from None
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][:max_tokens])


def _shorten(config: Any, layers: int) -> bool:
    """False if the model has no more layers than that."""
    depth = config.num_hidden_layers
    if layers >= depth:
        return False
    for name, value in vars(config).items():
        if name.endswith("_types") and isinstance(value, list) and len(value) == depth:
            setattr(config, name, value[:layers])
    config.num_hidden_layers = layers
    return True


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
