"""What all parts of the pool share: the time, the actions so far, and what is due."""

from snakemake_gpu_executor.model.config import PlannerConfig
from snakemake_gpu_executor.pool.actions import Action, NoticeAction

# Jobs that arrive within these seconds of each other are planned together.
BATCH_DELAY = 0.1


class Turn:
    """The current turn. One object serves all turns, so that what is due carries over."""

    def __init__(self, config: PlannerConfig) -> None:
        self.config = config
        self.now = 0.0
        self.is_halted = False  # The run is ending, so nothing more starts.
        self.should_place = False  # A waiting job may have found a share.
        self.review_at = 0.0
        self._actions: list[Action] = []
        self._topics: set[str] = set()

    def begin(self, now: float) -> None:
        self.now = now

    def act(self, action: Action) -> None:
        self._actions.append(action)

    def take_actions(self) -> list[Action]:
        actions = self._actions
        self._actions = []
        return actions

    def say_once(self, text: str, *, warning: bool = False, explains_wait: bool = False, topic: str = "") -> None:
        """Tell the user. With a `topic`, texts that differ only in their figures count as one."""
        topic = topic or text
        if topic not in self._topics:
            self._topics.add(topic)
            self.act(NoticeAction(text, warning, explains_wait))

    def halt(self) -> None:
        self.is_halted = True

    def try_placing(self) -> None:
        self.should_place = True

    def stop_placing(self) -> None:
        self.should_place = False

    def review_within(self, seconds: float) -> None:
        self.review_at = min(self.review_at, self.now + seconds)

    def review_in(self, seconds: float) -> None:
        """Set the next review, even if that postpones it."""
        self.review_at = self.now + seconds
