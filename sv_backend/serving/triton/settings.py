"""The Triton model's parameters."""

from pydantic import Field

from sv_backend.config import Settings


class ModelSettings(Settings):
    """The engine's settings, and defaults for the two inputs of the same names."""

    exclude_input_in_output: bool | None = Field(
        None, description="Leave the prompt out of answers. Only tensorrt_llm_bls echoes if unset."
    )
    add_special_tokens: bool = Field(
        True, description="Let the tokenizer add its special tokens, such as BOS, to text_input."
    )
