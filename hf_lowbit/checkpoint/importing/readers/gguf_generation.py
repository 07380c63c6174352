"""A GGUF file's generation config: above all, the tokens at which an answer ends."""

from typing import Any

from gguf import TokenType
from transformers import GenerationConfig

from hf_lowbit.compat import render_jinja_template

END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
END_TEXTS = frozenset(
    {
        *("<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
        *("<|eot_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<|return|>", "<|flush|>", "[e~["),
        *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<EOT>", "_<EOT>", "[EOT]"),
        *("<|eom_id|>", "<|call|>", "<|calls|>", "<|tool_response>"),
        *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
    }
)
"""llama.cpp stops at these by their text, so a file need not list them."""
ANSWER = "Forty-two"
CHAT = [{"role": role, "content": text} for role, text in (("user", "Hi"), ("assistant", ANSWER), ("user", "Thanks"))]


def _template_end(template: str, marks: dict[str, int], names: dict[str, str]) -> int | None:
    """The mark that follows an answer. Some templates have none but that which opens the next turn."""
    for chat in (CHAT[:2], CHAT):
        try:
            (text,), _ = render_jinja_template([chat], chat_template=template, **names)
        except Exception:  # A template may raise anything, and the model is of use without it.
            return None
        rest = text.partition(ANSWER)[2].lstrip()
        if mark := max(filter(rest.startswith, marks), key=len, default=None):
            return marks[mark]
    return None


def generation_config(fields: dict[str, Any], vocabulary: int) -> GenerationConfig:
    tokens, types = fields.get("tokenizer.ggml.tokens", ()), fields.get("tokenizer.ggml.token_type", ())
    if len(tokens) > vocabulary:
        raise ValueError(f"its tokenizer.ggml.tokens has {len(tokens):,} entries, for {vocabulary:,} embeddings")
    stated = {kind: fields.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("bos", *END_KEYS)}
    # Converters write -1 for a token that the model does not have.
    ids = {kind: index for kind, index in stated.items() if type(index) is int and 0 <= index < vocabulary}
    if stated["eos"] is not None and "eos" not in ids:
        raise ValueError(f"its tokenizer.ggml.eos_token_id is {stated['eos']!r:.80}, for {vocabulary:,} tokens")
    special = (TokenType.CONTROL, TokenType.USER_DEFINED)
    marks = {token: index for index, (token, kind) in enumerate(zip(tokens, types, strict=False)) if kind in special}
    by_text = {token: index for index, token in enumerate(tokens) if token in END_TEXTS}
    if by_text.keys() & {"<|return|>", "<|flush|>"} and by_text.keys() & {"<|call|>", "<|calls|>"}:
        by_text.pop("<|end|>", None)  # in these formats it ends the reasoning, and the answer follows
    if "</s>" in marks and types[marks["</s>"]] == TokenType.CONTROL:  # to Gemma and Qwen it is HTML
        by_text["</s>"] = marks["</s>"]
    ends = [*map(ids.get, END_KEYS), *by_text.values()]
    if template := fields.get("tokenizer.chat_template"):
        names = {f"{kind}_token": tokens[index] for kind, index in ids.items() if index < len(tokens)}
        ends.append(_template_end(template, marks, names))
    suppressed = [index for index in fields.get("tokenizer.ggml.suppress_tokens", ()) if 0 <= index < vocabulary]
    return GenerationConfig(
        bos_token_id=ids.get("bos"),
        eos_token_id=[index for index in dict.fromkeys(ends) if index is not None] or None,
        suppress_tokens=suppressed or None,
    )
