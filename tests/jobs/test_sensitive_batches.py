from django_flowq import Attempt, Job, batch_task, testing


def test_batch_failure_with_sensitive_items_redacts_every_item(db, caplog):
    @batch_task(size=2, sensitive=["item"])
    def charge(cards: list[str]) -> None:
        raise ConnectionError(f"no answer for {cards}")

    charge.enqueue_many({"item": card} for card in ("card-one", "card-two"))
    testing.run_next()
    stored = str([*Job.objects.values_list("error"), *Attempt.objects.values_list("error", "traceback")])
    for text in (stored, caplog.text):
        assert "no answer" in text
        assert "card-" not in text
