description: Three short bursts of 50x, with little time to catch up between them.
base: 5/s
phases:
  - {name: calm-1, rate: 1x, duration: 12s}
  - {name: burst-1, rate: 50x, duration: 4s}
  - {name: calm-2, rate: 1x, duration: 12s}
  - {name: burst-2, rate: 50x, duration: 4s}
  - {name: calm-3, rate: 1x, duration: 12s}
  - {name: burst-3, rate: 50x, duration: 4s}
  - {name: calm-4, rate: 1x, duration: 12s}
