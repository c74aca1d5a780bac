from tilepipe.cli.main import main

raise SystemExit(main())
