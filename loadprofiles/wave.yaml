description: Three swells from 1x to 20x and back, like days in small.
base: 5/s
phases:
  - {name: rise-1, rate: 1x, to: 20x, duration: 10s}
  - {name: fall-1, rate: 20x, to: 1x, duration: 10s}
  - {name: rise-2, rate: 1x, to: 20x, duration: 10s}
  - {name: fall-2, rate: 20x, to: 1x, duration: 10s}
  - {name: rise-3, rate: 1x, to: 20x, duration: 10s}
  - {name: fall-3, rate: 20x, to: 1x, duration: 10s}
