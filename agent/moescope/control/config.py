"""The changes that the agent's config asks for."""

from collections.abc import Iterator
from functools import partial

from moescope.control.changes import Change
from moescope.control.jobs import Job, Waiting, apply
from moescope.control.reconciler import Reconciler
from moescope.errors import MoescopeError
from moescope.formats.bias import bias_from, read_bias_file
from moescope.routing.steps import Array
from moescope.settings.files import written_at


class ConfigFollower:
    def __init__(self, reconciler: Reconciler) -> None:
        self.jobs: list[Job] = []
        self._reconciler = reconciler
        self._followed: object = None

    def tick(self) -> None:
        """Asks again whenever the config, its bias file or the engine's ranks change."""
        reconciler, config = self._reconciler, self._reconciler.settings().controller
        asked = (config.tau, config.cooldown, config.force, config.bias_file, written_at(config.bias_file))
        if reconciler.channel.unreachable or (asked, *reconciler.channel.reports) == self._followed:
            return
        self.cancel()
        self._followed = asked, *reconciler.channel.reports
        old = {(change.tuning.digest, change.text): change for change in reconciler.changes.of("config")}
        new = [change for change in self._changes() if not old.pop((change.tuning.digest, change.text), None)]
        # A bias is apart, so that it neither waits for the others' dry run nor fails with it.
        groups = ([change for change in new if (change.action == "bias") == is_bias] for is_bias in (False, True))
        self.jobs = [Job(partial(self._apply, group, config.force)) for group in groups if group]
        reconciler.drop(old.values(), "lapsed", "the config has changed")

    def cancel(self) -> None:
        """The next tick starts afresh."""
        self._followed = None
        for job in self.jobs:
            job.cancel("the config or the engine has changed")

    def _changes(self) -> Iterator[Change]:
        config, model = self._reconciler.settings().controller, self._reconciler.engine.model
        values: dict[str, Array | float | None] = {"tau": config.tau, "cooldown": config.cooldown or None}
        try:
            if config.bias_file:
                values["bias"] = bias_from(read_bias_file(config.bias_file), model, any_checkpoint=config.force)
        except MoescopeError as error:
            self._reconciler.note("bias", "config", "failed", str(error))
        for action, value in values.items():
            if value is not None:
                change = Change.of(action, "config", value, model)
                change.text += ", forced" * config.force
                yield change

    def _apply(self, changes: list[Change], force: bool, _: Job) -> Waiting[None]:
        reconciler = self._reconciler
        try:
            yield from apply(reconciler, changes, force=force)
        except MoescopeError as error:
            if not any(change.error for change in changes):  # Otherwise the journal has it already.
                for change in changes:
                    reconciler.note(change.action, "config", "failed", f"{change.text}: {error}")
