"""A plan's rows as conversations: their tokens, and the score of the held-out ones."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

from transformers import TrainerState

from sealrun.compute.network import Network
from sealrun.data.dataset import Dataset
from sealrun.data.mixture import Mixture, labelled
from sealrun.data.order import Order
from sealrun.data.rows import Row
from sealrun.errors import InputError, SealrunError, counted
from sealrun.evaluation.results import RowResult
from sealrun.evaluation.scoring import score_rows
from sealrun.models.fit import Fit, length_limits
from sealrun.plans.inputs import locate, planned_scorer
from sealrun.scoring.scores import Scorer, logged_means
from sealrun.storage import Json
from sealrun.tokens.cache import TokenizedRows, tokenized
from sealrun.tokens.overlong import Limit
from sealrun.tokens.rendering import plan_renderer
from sealrun.tokens.replies import ReplyReader
from sealrun.tokens.usage import Usage
from sealrun.training.executor import each_held_out
from sealrun.training.footprint import Demand
from sealrun.training.objective import Setting
from sealrun.training.source import ModelSource, run_context

_OWN_METRICS = {
    *("step", "stage", "loss", "grad_norm", "learning_rate", "learning_rates", "loss_scale", "tokens", "kl", "reward"),
    *("completion_length", "unscored_share", "no_signal_share", "cut_off_share", "aux_loss"),
    *("score", "unparseable", "rows", "rows_dropped", "rows_truncated"),
}


class Conversations:
    def __init__(self, setting: Setting, *, reserve: int = 0) -> None:
        """With `reserve`, a row is only its prompt, which must leave room for so many tokens."""
        self.setting, plan, inputs = setting, setting.plan, setting.inputs
        self.renderer = plan_renderer(plan, inputs)
        self.reader = ReplyReader(self.renderer)
        name = plan.recipe.evaluation and plan.recipe.evaluation.scorer
        self.scorer = planned_scorer(plan, name) if name else None
        self.limit, self.context = length_limits(plan, run_context(setting))
        self.stages = [self._tokenize(rows, reserve) for rows in inputs.stages]
        self.orders = [
            Order(rows, plan.order_seed, number, dropped=self.stages[number].overlong.tolist())
            for number, rows in enumerate(inputs.stages)
        ]
        usages = [tokens.usage for tokens in self.stages]
        usages.append(Usage(set(), {self.renderer.stop_ids[0]}))  # rows that are only prompts must be ended too
        if (rows := inputs.evaluation) is not None:
            self.has_targets = not reserve and (self.scorer is None or all(row.trained for row in rows))
            self.held_out = self._tokenize(rows, 0 if self.has_targets else reserve or 1, scored=bool(self.scorer))
            if self.scorer:
                self.require_readable((rows[row] for row in self.kept), self.scorer)
            usages.append(self.held_out.usage._replace(written=set()))
        self.source = ModelSource(setting, Fit(plan, self.renderer.tokenizer, self.renderer.stop_ids, usages))
        for note in [*self.renderer.notes, *(note for tokens in self.stages for note in tokens.notes)]:
            setting.note("rendering", note)
        self.dropped = sum(tokens.dropped for tokens in self.stages)
        self._note_overlong("Rows", inputs.stages, self.stages)
        if inputs.evaluation is not None:
            self._note_overlong("Held-out rows", [inputs.evaluation], [self.held_out])
        self.demand = Demand.of_rows(plan, self.stages, self.limit, reserve)

    @property
    def kept(self) -> list[int]:
        """The held-out rows to measure now."""
        return self.setting.held_out(set(self.held_out.overlong.tolist()))[0]

    def require_readable(self, rows: Iterable[Row], scorer: Scorer) -> None:
        if self.setting.earlier is None:  # a later start has the same rows and template
            self.reader.require_readable(rows, scorer)

    def trainer_state(self, done: int) -> TrainerState:
        """What a user's function learns of a run that has made so many updates. Epochs count within a stage."""
        plan = self.setting.plan
        number, places = locate(plan, max(done, 1))
        stage, first = plan.stages[number], self.setting.workers.rank == 0
        return TrainerState(
            global_step=done,
            max_steps=plan.total_updates,
            epoch=places.stop / stage.rows if done else 0,
            num_train_epochs=math.ceil(stage.presentations / stage.rows),
            is_local_process_zero=first,
            is_world_process_zero=first,
        )

    def score(self, network: Network, scorer: Scorer, max_new_tokens: int) -> dict[str, float]:
        rows, state = self.setting.inputs.evaluation, self.trainer_state(self.setting.step)
        assert rows is not None

        def scored(share: Sequence[int]) -> list[RowResult]:
            return score_rows(network, self.reader, [rows[row] for row in share], scorer, max_new_tokens, state)

        results = each_held_out(self.setting.workers, self.kept, scored)
        if not (scores := [result.score for result in results if result.score is not None]):
            raise SealrunError(f"The scorer {scorer.name} returned None for every held-out row. Correct it.")
        unparseable = sum(result.unparseable for result in results)
        logged = {f"eval_{name}": mean for name, mean in users_metrics(each.logged for each in results).items()}
        return {"eval_score": math.fsum(scores) / len(scores), "eval_unparseable": unparseable} | logged

    def held_out_counts(self) -> dict[str, float]:
        kept, dropped = self.setting.held_out(set(self.held_out.overlong.tolist()))
        cut = sum(row in self.held_out.cuts for row in kept)
        return {"eval_rows": len(kept), "eval_rows_dropped": dropped} | ({"eval_rows_truncated": cut} if cut else {})

    def summary(self, network: Network) -> Json:
        cuts = [lost for tokens in self.stages for lost in tokens.cuts.values()]
        counts = {"dropped_rows": self.dropped, "truncated_rows": len(cuts), "truncated_tokens": sum(cuts)}
        return counts | {"path": "plain" if network.path == "plain" else "tree"}

    def _note_overlong(self, what: str, datasets: list[Dataset[Row]], stages: list[TokenizedRows]) -> None:
        def count(found: list[list[int]]) -> str:
            by_source: Counter[str] = Counter()
            for rows, numbers in zip(datasets, found, strict=True):
                if isinstance(rows, Mixture):
                    for (name, _), span in zip(labelled(rows.sources), rows.spans, strict=True):
                        by_source[name] += sum(number in span for number in numbers)
            sources = ", ".join(f"{own:,} of {name}" for name, own in by_source.items() if own)
            return f"{sum(map(len, found)):,}" + (f" ({sources})" if sources else "")

        if any(dropped := [tokens.overlong.tolist() for tokens in stages]):
            self.setting.note("overlong", f"{what} dropped as longer than {self.limit:,} tokens: {count(dropped)}.")
        if any(cut := [list(tokens.cuts) for tokens in stages]):
            lost = counted(sum(sum(tokens.cuts.values()) for tokens in stages), "token")
            self.setting.note("truncated", f"{what} cut to {self.limit:,} tokens: {count(cut)}, which lose {lost}.")

    def _tokenize(self, rows: Dataset[Row], reserve: int, *, scored: bool = False) -> TokenizedRows:
        limit = Limit(self.setting.plan.recipe.data.overlong, self.limit, self.context, reserve)
        tokens = partial(tokenized, rows, self.renderer, limit, scored=scored, team=self.setting.workers)
        try:
            return tokens()
        except InputError:
            if self.setting.earlier is None:
                raise
        self.renderer.screens = False  # a run goes on with the rows that it began with
        return tokens()


def users_metrics(logged: Iterable[dict[str, float]]) -> dict[str, float]:
    """What users' functions gave `log_metric`, under names that none of the run's own metrics has."""
    return {
        f"logged_{name}" if name in _OWN_METRICS or name.startswith(("eval_", "rewards/")) else name: mean
        for name, mean in logged_means(logged).items()
    }
