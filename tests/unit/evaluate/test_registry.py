import pytest

from eagle_swap.cli.evaluate import command
from eagle_swap.errors import ConfigError
from eagle_swap.evaluate import GenerationTask, get_task_class, register_task


@pytest.mark.parametrize("name", sorted({*command.commands, "object-presence"} - {"suite"}))
def test_get_task_class_finds_each_built_in_task(name):
    assert get_task_class(name).name == name


def test_get_task_class_lists_the_names_when_the_name_is_unknown():
    with pytest.raises(ConfigError, match=r"no task 'popes'.*masks"):
        get_task_class("popes")


def test_register_task_rejects_a_name_that_is_taken():
    expected_class = get_task_class("masks")
    with pytest.raises(ConfigError, match="already registered"):
        register_task("masks")(type("OtherTask", (GenerationTask,), {}))
    assert get_task_class("masks") is expected_class
