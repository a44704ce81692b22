"""A walk through every page, for the tests that are about what lies around the dashboard."""


def tour(job, step):
    """Each link to follow, and a text that it leads to. It starts on a page of a job that has taken a checkpoint."""
    return [
        ("Checkpoints", "completed"),
        ("Timeline", "starting"),
        ("Errors", "Exceptions"),
        ("Configuration", "batch_size"),
        ("Overview", "Records in"),
        (step, "Subtasks"),
        ("Process", "Event loop lag"),
        ("Jobs", job),
    ]
