"""XLM-RoBERTa."""

from tokenloom.models.families import roberta


class XlmRoberta(roberta.Roberta, model_type="xlm-roberta"):
    pass
