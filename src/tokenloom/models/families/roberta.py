"""RoBERTa."""

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models.architecture import Dense
from tokenloom.models.bert_like import BertLike


class Roberta(BertLike, model_type="roberta"):
    covers = "encoders and cross-encoders"
    root_name = "roberta."

    def positions(self) -> Matrix:
        return self.positions_after(self.config.count("pad_token_id", default=1, low=0))

    def classifier(self) -> tuple[Dense, ...]:
        return self.two_layers("classifier.dense", "tanh", "classifier.out_proj")
