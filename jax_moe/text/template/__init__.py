"""Chat through a Jinja template, with the prompt that `transformers` gives."""

from jax_moe.text.template.format import TemplateFormat

__all__ = ["TemplateFormat"]
