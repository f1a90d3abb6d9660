import threading

from olmo_rl.train.loaders import groups as group_loader
from olmo_rl.train.policy_module import PolicyTrainModule
from tests.jobs import assert_whole, train_tiny


def make_writing_and_training_meet():
    """Each waits for the other, so the run fails unless both are under way at once."""
    meeting = threading.Barrier(2, timeout=30)

    def after_meeting(function):
        def call(*args, **kwargs):
            meeting.wait()
            return function(*args, **kwargs)

        return call

    group_loader.write_groups = after_meeting(group_loader.write_groups)
    PolicyTrainModule.train_batch = after_meeting(PolicyTrainModule.train_batch)


def test_a_steps_rollouts_are_written_while_it_trains(tmp_path):
    train_tiny(tmp_path / "run", "--steps=2", prepare=make_writing_and_training_meet).succeed()
    assert_whole(tmp_path / "run", 2)
