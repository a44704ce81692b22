"""Where each life finds the job's state: its directory, its remote, and the savepoint that it may start from."""

import shutil
from itertools import count


class Homes:
    def __init__(self, world, folder, *, remote):
        self._world, self._folder, self._numbers = world, folder, count(1)
        self._gets_remote = remote
        self.start_over(None)

    def start_over(self, savepoint):
        """On an empty directory and a new prefix."""
        self.savepoint, self.directory = savepoint, self._new_directory()
        self._world.epoch += 1
        self._world.remote = None
        # Copies of directories, as lives have left them.
        self._older = []
        self._ran_alone = False

    def new_savepoint(self):
        name = f"savepoint-{next(self._numbers)}"
        return (
            f"s3://simulated/{name}" if self._gets_remote and self._world.random.random() < 0.5 else self._folder / name
        )

    @property
    def can_move(self):
        """A directory that has run alone is the only copy, until its first upload is whole."""
        world = self._world
        return world.remote is not None and (not self._ran_alone or world.prefixes[world.remote].checkpoint is not None)

    def prepare(self):
        """Is called before each life."""
        world = self._world
        if self._gets_remote and world.remote is None and world.random.random() < 0.8:
            world.remote = f"s3://simulated/job-{world.epoch}"
            world.note("remote added" if self._ran_alone else "remote")
        elif self.can_move and world.random.random() < 0.6:
            self.move()
        self._ran_alone |= world.remote is None

    def move(self, *, empty=False):
        self.directory = self._new_directory()
        if self._older and not empty and self._world.random.random() < 0.5:
            older = self._world.random.choice(self._older)
            self._world.note("older directory", older.name)
            shutil.copytree(older, self.directory)
        else:
            self._world.note("empty directory")

    def keep(self, directory):
        """Only of a life that got past its start. Another's may have begun a log of its own, and is then refused."""
        if self.can_move:  # A start that is aborted returns too.
            self._older.append(shutil.copytree(directory, self._new_directory()))

    def _new_directory(self):
        return self._folder / f"state-{next(self._numbers)}"


class ClusterHomes(Homes):
    def start_over(self, savepoint):
        super().start_over(savepoint)
        self._all_uploaded = False

    @property
    def can_move(self):
        """Each worker uploads its own store, and all have done so once a life with the remote has started."""
        return self._world.remote is not None and (not self._ran_alone or self._all_uploaded)

    def keep(self, directory):
        self._all_uploaded = self._world.remote is not None
        super().keep(directory)

    def new_cache(self):
        """Room on another machine."""
        return self._new_directory()
