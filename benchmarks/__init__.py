"""`make bench` runs the `main()` of every module here whose name starts with `bench_`."""
