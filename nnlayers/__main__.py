from nnlayers.cli.main import main

raise SystemExit(main())
