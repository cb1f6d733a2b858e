module github.com/retryledger/retryledger/tools/lint

go 1.26.0
