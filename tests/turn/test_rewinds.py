"""What a rewind keeps, and what starts afresh after it."""

from proxy.turn.policy import notes
from tests.serving import Served, hermes
from tests.turn.samples import BAD, GOOD, PAY


def test_each_retry_samples_with_another_seed_and_a_request_stays_repeatable():
    def seeds():
        served = Served(BAD, BAD, "That is too much.")
        served.chat(tools=[PAY], seed=7)
        return [job.sampling.seed for job in served.driver.jobs]

    first = seeds()
    assert (first[0], len(first), len(set(first))) == (7, 3, 3)
    assert seeds() == first


def test_each_call_of_a_turn_gets_its_own_retry():
    second_bad, second_good = hermes("pay", amount="more"), hermes("pay", amount=90)
    result = Served(BAD, f"{GOOD}\n{second_bad}", second_good).chat(tools=[PAY])
    assert result["calls"] == [("pay", {"amount": 500}), ("pay", {"amount": 90})]
    assert result["repairs"] == ["regenerated"] * 2


def test_a_rewind_to_the_place_of_a_lead_in_keeps_the_lead_in():
    served = Served(BAD, BAD, "<|im_start|>", "No.")
    assert served.chat(tools=[PAY], tool_choice="none")["content"].strip() == "No."
    assert served.driver.prompt().endswith(f"{notes.LEAD_IN}\n")
