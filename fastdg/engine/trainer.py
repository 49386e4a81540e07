"""The trainer owns all that training changes, and takes it through the steps. It never sees the target domain."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fastdg.augment.views import Views
from fastdg.common.errors import Paused, Stopped, UserError
from fastdg.common.tracking import tracked
from fastdg.config import Config
from fastdg.data.loading.batches import Batch
from fastdg.data.split import Split
from fastdg.engine.batch_size import check_batch_size, check_memory, images_at_once
from fastdg.engine.choices import Choices
from fastdg.engine.frozen import FrozenPart
from fastdg.engine.learner import build_learners
from fastdg.engine.metrics import Metrics, Totals, evaluation_line
from fastdg.engine.optimizers import restart, set_rates
from fastdg.engine.output import Output
from fastdg.engine.plan import Phase, Plan, Planner
from fastdg.engine.record import Record
from fastdg.engine.scoring import build_dcaug, build_scorers
from fastdg.engine.selection import Selection
from fastdg.engine.step import step
from fastdg.methods import dcaug, sfa
from fastdg.methods.hooks import load_hooks
from fastdg.run.checkpoints import Checkpoint, tensors_under
from fastdg.run.model_file import origin, pretrained_digest
from fastdg.runtime.device import Runtime
from fastdg.runtime.randomness import torch_seed
from fastdg.runtime.transfer import upload_together

BEFORE_START = -1  # as the last step evaluated

Replay = Callable[[Tensor, Plan], Totals]


class Trainer:
    """Every rank has one, and they all hold the same state."""

    def __init__(self, config: Config, split: Split, runtime: Runtime, seen: Mapping[str, Any] | None = None) -> None:
        """`seen` is what the model's file will say of its data."""
        self.config, self.runtime = config, runtime
        self.shard = runtime.ranks.shard(config.data.batch_per_domain * config.data.domains_in_step(len(split.train)))
        check_memory(config, self.shard, runtime.device)
        at_once = images_at_once(config, self.shard)
        micro_batches = math.ceil(len(self.shard) / at_once)
        self.inference_batch = 2 * at_once

        hooks = load_hooks(config)
        runtime.seed(torch_seed(config.seed, step=0))
        self.learners = build_learners(config, split, runtime, hooks.loss)
        check_batch_size(config, self.learners, self.shard)
        classifier = self.learners["label"]
        self.record = self.record_for(config, seen or {})
        self.selection, self.final_model = self.record.selection, self.record.selection.model
        self.frozen: FrozenPart | None = None
        if classifier.cuts:
            student = classifier.for_inference(averaged=False)
            self.frozen = FrozenPart(student, classifier.cuts, runtime, self.inference_batch)
        self.addons = list(classifier.addons.values())
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")

        self.views = Views(config, runtime, self.shard, hooks.operations)
        self.planner = Planner(config, classifier, self.views, micro_batches)
        views_at_once = math.ceil(2 * len(self.shard) / micro_batches)
        self.scorers = build_scorers(config, self.learners, self.frozen, runtime, views_at_once)
        self.dcaug = build_dcaug(config, self.scorers, micro_batches, hooks.reward)
        self.kernels = self._check_kernels()
        self.graphs: dict[Phase, Replay] = {}  # `capture` fills it

        self.step = 0  # the last step trained
        self.evaluated = BEFORE_START if config.starts_trained else 0  # the last step evaluated
        self.last_step = config.train.last_step
        self.metrics = Metrics(Choices(config, list(split.train), list(hooks.operations)), runtime)
        self.start: dict[str, Tensor] = {}  # the model before its backbone trained, if the run needs that at its end
        self.plain_probe: dict[str, Tensor] = {}  # the head that whole images alone give, which a run is compared with
        if config.starts_trained:
            self._keep_start()
        # A checkpoint holds neither frozen weights nor the taps' copy of the backbone, so a resume needs those again.
        self._needs_pretrained = bool(classifier.model.frozen_tensors) or any(addon.taps for addon in self.addons)
        self.pretrained = pretrained_digest(classifier.model) if self._needs_pretrained or config.starts_trained else ""
        self._saved = self.step, self.evaluated  # as they are in the newest checkpoint

    def record_for(self, config: Config, seen: Mapping[str, Any]) -> Record:
        """For a run that this training serves. Call it before the weights have moved."""
        classifier = self.learners["label"]
        began_as = origin(classifier.model, config, seen, self.runtime.precision)
        return Record(Selection(classifier.for_inference(averaged=config.teacher.final), config.data.pixels, began_as))

    @property
    def is_untouched(self) -> bool:
        return self.is_new if self.config.starts_trained else not self.step

    @property
    def is_new(self) -> bool:
        """Whether it starts trained, and that start has yet to be evaluated."""
        return (self.step, self.evaluated) == (0, BEFORE_START)

    @torch.no_grad()
    def start_from(self, weight: Tensor, bias: Tensor) -> None:
        """Gives the classifier that head."""
        classifier = self.learners["label"]
        classifier.linear.weight.copy_(weight)
        classifier.linear.bias.copy_(bias)
        self.runtime.ranks.copy_from_first(classifier.linear.parameters())
        if classifier.teacher:
            classifier.teacher.copy_student()
        self._keep_start()

    def _keep_start(self) -> None:
        is_compared = self.config.probe.enabled and self.config.data.target and self.last_step
        self.start = {}
        if is_compared or any(addon.overrides("final") for addon in self.addons):
            state = self.learners["label"].model.moving_state()
            self.start = {name: value.to("cpu", copy=True) for name, value in state.items()}

    def shorten(self) -> None:
        """Call it when the config has come to end sooner."""
        self.last_step, self._saved = self.config.train.last_step, (BEFORE_START, BEFORE_START)
        if not self.last_step:
            self._keep_start()

    @property
    def steps_left(self) -> range:
        return range(self.step + 1, 1 + (self.step if self._ended_early else self.last_step))

    @property
    def _ended_early(self) -> bool:
        return any(addon.ended for addon in self.addons)

    def fit(self, batches: Iterable[Batch], outputs: list[Output]) -> None:
        """Trains on `batches`, which are those of `steps_left`. If it is stopped, it saves a checkpoint first.

        The first output is this run's. Any others are its twins', which are left with a checkpoint of the last step.
        """
        throughput, first, own = self.metrics.throughput, self.step + 1, outputs[0]
        throughput.restart()
        try:
            self._review(outputs)  # the run may have stopped in the middle of an evaluation
            for batch in batches:
                if not self.steps_left:
                    break
                self.train_step(batch)
                if own.progress:
                    own.progress.advance(self.step)
                self._review(outputs)
                if self.step == first and (self.steps_left or throughput.earlier_images):
                    throughput.restart()
                if self.steps_left and own.checkpoint_is_due(self.step):
                    self.save(outputs)
        except (Stopped, Paused):
            self.save(outputs)
            raise
        # Saved before an evaluation that only the last step gets: a run that is given more steps must not have had it.
        with throughput.paused():
            self.save(outputs)
        self._review([own], closing=True)

    def train_step(self, batch: Batch) -> Totals:
        """The host's part of a step: plans it, launches it, and does what only some steps do."""
        with tracked("planning"):
            plan, policy = self.planner.plan(batch)
        for learner in self.learners.values():
            for_addon = any(addon.restarts_optimizer(batch.step) for addon in learner.addons.values())
            if learner.objective.restarts_optimizer(batch.step) or for_addon:
                restart(learner.optimizer)

        totals = self.launch(batch.images, plan, self.graphs[plan.phase] if self.graphs else None)

        for learner in self.learners.values():
            if learner.teacher and batch.step == 1:
                learner.teacher.copy_student()
        for addon in self.addons:
            with tracked(type(addon).__name__):
                addon.after_step(batch.step)
        if not self.start and batch.step == self.config.train.head_warmup:
            self._keep_start()
        self.step = batch.step
        self.metrics.add_step(batch.step, totals, policy, batch.shard.total)
        return totals

    def launch(self, images: Tensor, plan: Plan, replay: Replay | None) -> Totals:
        self.runtime.seed(torch_seed(self.config.training_seed, plan.step, self.runtime.ranks.number))
        return replay(images, plan) if replay else self.compute(images, upload_together(plan, images.device))

    def compute(self, images: Tensor, plan: Plan) -> Totals:
        """The device's part of a step, which is what a graph records."""
        set_rates(self.learners["label"].groups, plan.rates)
        return step(images, plan, self.views, self.frozen, self.dcaug, self.learners.values(), self.scaler)

    def _review(self, outputs: list[Output], closing: bool = False) -> None:
        """Logs, evaluates and selects, if this step is due for it."""
        train = self.config.train
        evaluates = self.evaluated < self.step and (closing or self.step % train.eval_every == 0)
        logs = evaluates or self.step % train.log_every == 0
        if logs and (line := self.metrics.log_line(self.step)):
            for output in outputs:
                output.add_line(line)
        if evaluates and outputs[0].validate:
            with self.metrics.throughput.paused(), tracked("evaluation"):
                self._evaluate(outputs)

    def _evaluate(self, outputs: list[Output]) -> None:
        """A twin whose own weights are not finite leaves `outputs`, and finds that out in a job of its own."""
        found = {validate: validate() for validate in dict.fromkeys(each.validate for each in outputs) if validate}
        scored = [(each, found[each.validate]) for each in outputs if each.validate]
        scored[1:] = [(each, scores) for each, scores in scored[1:] if math.isfinite(scores.loss)]
        lines = [evaluation_line(self.step, scores) | each.for_the_record() for each, scores in scored]
        outputs[:], self.evaluated = [each for each, _ in scored], self.step
        for output, line in zip(outputs, lines, strict=True):
            output.add_line(line)
        for addon in self.addons if self.step else ():
            addon.after_evaluation(lines[0]["val_loss"])
        for output, scores in () if self._ended_early else scored:
            output.keep_if_best(self.step, scores)

    def save(self, outputs: list[Output]) -> None:
        if not self.runtime.ranks.first or self._saved == (self.step, self.evaluated):
            return
        values = self.metrics.state_dict() | {"step": self.step, "evaluated": self.evaluated}
        values |= {"precision": self.runtime.precision, "ways": dict(self.runtime.ways.taken)}
        if self._needs_pretrained:
            values["pretrained"] = self.pretrained
        # Before the first step the optimiser's state is all zeros, and twice as large as what it trains.
        tensors = {name: value for name, value in self.state_dict().items() if self.step or "/optimizer/" not in name}
        for part, own in {"start": self.start, "plain_probe": self.plain_probe}.items():
            tensors |= {f"{part}/{name}": value for name, value in own.items()}
        for output in outputs:
            output.save_checkpoint(Checkpoint(values, tensors))
        self._saved = self.step, self.evaluated

    def resume(self, checkpoint: Checkpoint) -> None:
        values = checkpoint.values
        if values.get("pretrained", self.pretrained) != self.pretrained:
            model = self.config.model
            source = f"model.init={model.init}" if model.init else f"model.pretrained={model.pretrained}"
            raise UserError(
                f"the weights of {source} are not those that this run began "
                "with, and its checkpoint holds only what trains. Put those weights back, or choose another `out`."
            )
        self.step, self.evaluated = self._saved = values["step"], values["evaluated"]
        self.load_state_dict(checkpoint.tensors)
        self.record.resume(checkpoint)
        self.start = tensors_under("start/", checkpoint.tensors)
        self.plain_probe = tensors_under("plain_probe/", checkpoint.tensors)
        self.metrics.load_state_dict(values, finished=not self.steps_left)

    def state_dict(self) -> dict[str, Tensor]:
        """Everything that a step changes. No name depends on the number of processes or on the device."""
        state: dict[str, Tensor] = {}
        for subject, learner in self.learners.items():
            state |= learner.state_dict(f"{subject}/")
        for scorer, model in self.scorers.items():
            state |= model.state_dict(prefix=f"{scorer.subject}/scoring/{scorer.part}/")
        if scaler := self.scaler.state_dict():
            state["loss_scale/scale"] = torch.tensor(scaler["scale"])
            state["loss_scale/good_steps"] = torch.tensor(scaler["_growth_tracker"])
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for subject, learner in self.learners.items():
            learner.load_state_dict(tensors_under(f"{subject}/", state))
        for scorer, model in self.scorers.items():
            # Another device may have scored in another way, which keeps no state.
            model.load_state_dict(tensors_under(f"{scorer.subject}/scoring/{scorer.part}/", state), strict=False)
        if saved := tensors_under("loss_scale/", state):
            values = {"scale": saved["scale"].item(), "_growth_tracker": saved["good_steps"].item()}
            self.scaler.load_state_dict(self.scaler.state_dict() | values)  # ignored unless this process uses fp16 too

    def _check_kernels(self) -> dict[str, str]:
        """Before the first step, because a check reads from the device."""
        used = {}
        if self.dcaug:
            has_papers_reward = self.dcaug.own_reward is None and not (
                self.config.data.multilabel and self.dcaug.scores_labels
            )
            used["select"] = has_papers_reward and dcaug.uses_kernel(self.runtime.device)
        if self.config.sfa.enabled:
            used["noise"] = sfa.uses_kernel(self.runtime.device)
        return {name: "triton" if triton else "torch" for name, triton in used.items()}
