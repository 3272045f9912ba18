"""Many tasks, each in a fresh sandbox: `sources` reads them, `runner` runs them, `results` says what came of them."""
