import concurrent.futures
import os
import signal
import threading

import ftc
import pytest


def weights(outcome):
    return (outcome.export / "adapter_model.safetensors").read_bytes()


def test_a_job_trains_answers_and_merges(spec, folder):
    plan, events, threads = spec.compile(), [], set()
    outcome = plan.train(on_event=events.append, on_step=lambda _: threads.add(threading.current_thread()))
    assert (outcome.finished, outcome.steps, threads) == (True, 40, {threading.current_thread()})
    assert [event.step for event in events if isinstance(event, ftc.Step)] == list(range(1, 41))
    assert plan.evaluate().loss == [event.loss for event in events if isinstance(event, ftc.Evaluation)][-1]
    assert plan.generate(["hello", "bye"]) == ["ahoy matey", "fair winds"]
    assert plan.generate("hello", base=True, max_tokens=4) != "ahoy matey"
    assert plan.export("again", checkpoint="last") == 40
    plan.merge("merged")
    assert spec.set("model", folder / "merged").compile().generate("hello", base=True) == "ahoy matey"
    with pytest.raises(ftc.Error, match="overwrite=True"):
        plan.train()
    with pytest.raises(ftc.Error, match="is not a plan"):
        plan.save("model/config.json")


@pytest.mark.parametrize("reason", [KeyboardInterrupt, SystemExit, ValueError])
def test_an_interruption_saves_and_is_raised(spec, reason):
    # A shell starts a job in the background with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    whole = spec.set("output.dir", "whole").compile().train()
    plan, steps = spec.set("output.dir", "parts").compile(), []

    def interrupt(step):
        if step.step == 3 and reason is KeyboardInterrupt:
            os.kill(os.getpid(), signal.SIGINT)
        elif step.step == 3:
            raise reason

    with pytest.raises(reason):
        plan.train(on_step=interrupt)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    resumed = plan.train(resume=True, on_step=steps.append)
    assert steps[0].step in (4, 5)
    assert weights(resumed) == weights(whole)


def test_a_call_lets_go_of_the_gil(spec):
    """The library waits for a pipe that only another Python thread can fill."""
    os.mkfifo("pipe")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        loading = pool.submit(ftc.Spec.load, "pipe")
        with open("pipe", "w") as pipe:
            pipe.write(str(spec))
        outcome = loading.result().compile().train(stop_after=1)
    assert (outcome.finished, outcome.steps) == (False, 1)


def test_functions_are_rewards(spec):
    spec.set("objective", ftc.Grpo(group=8, max_tokens=2, rewards=[ftc.Weighted(0.1, ftc.Matches("ahoy"))]))
    spec.set("data", {"source": [{"prompt": "hello", "wanted": "ahoy"}], "eval_source": None})
    plan, steps = spec.set("train.steps", 60).compile(), []
    rewards = [lambda reply: reply.record["wanted"] in reply.text, lambda reply: reply.text != ""]
    plan.train(rewards=rewards, on_step=steps.append)
    assert steps[0].reward < 1.0 and steps[-1].reward > 2.0
    with pytest.raises(KeyError, match="missing"):
        plan.train(rewards=lambda reply: reply.record["missing"], overwrite=True)
