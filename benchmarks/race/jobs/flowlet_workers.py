from benchmarks import divided


def run(job, folder, rows):
    *_, metrics = divided.run(job, f"{folder}/*.jsonl", 2, rows)
    return metrics.checkpoints.completed
