version: "2"

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - gocheckcompilerdirectives
    - gocritic
    - godox
    - intrange
    - misspell
    - nolintlint
    - revive
    - rowserrcheck
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    # The import rules of docs/code.md. Tests may put the sides together.
    depguard:
      rules:
        protocol:
          list-mode: lax
          files: ["**/internal/protocol/**", "!$test"]
          allow:
            - github.com/retryledger/retryledger/gen
            - github.com/retryledger/retryledger/internal/protocol
          deny:
            - pkg: github.com/retryledger/retryledger
              desc: protocol imports only gen
        client:
          files: ["**/internal/client/**", "**/internal/guard/**", "**/sdk/**", "!**/sdk/sdktest/**", "!**/sdk/embedded/**", "!$test"]
          deny:
            - pkg: github.com/retryledger/retryledger/internal/server
              desc: the client side links no server
            - pkg: github.com/retryledger/retryledger/server
              desc: the client side links no server
            - pkg: github.com/retryledger/retryledger/ledger
              desc: a rule that both sides need belongs in internal/protocol
        server:
          files: ["**/server/**", "**/ledger/**", "**/registry/**", "!$test"]
          deny:
            - pkg: github.com/retryledger/retryledger/internal/client
              desc: the server side links no client
            - pkg: github.com/retryledger/retryledger/sdk
              desc: the server side links no client
        operator:
          files: ["**/internal/client/**", "**/internal/server/**", "**/sdk/**", "**/ledger/**", "**/registry/**", "**/examples/**", "!$test"]
          deny:
            - pkg: github.com/retryledger/retryledger/internal/operator
              desc: only cmd and the server's wiring import operator
        testkit:
          files: ["!**/internal/testkit/**", "!**/integration/**", "!**/bench/**", "!$test"]
          deny:
            - pkg: github.com/retryledger/retryledger/internal/testkit
              desc: only tests import testkit
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    generated: strict
    presets:
      # Close, Flush, printing and the like, whose errors leave nothing to do.
      - std-error-handling

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/retryledger/retryledger

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
