// Command withpg runs a command beside a private PostgreSQL cluster, whose URL
// is in RETRYLEDGER_TEST_POSTGRES, and removes the cluster afterwards. With -mariadb
// it does the same for a MariaDB server, whose DSN is in RETRYLEDGER_TEST_MARIADB.
//
//	go run ./internal/testkit/pgtest/withpg [-mariadb] [-c name=value]... -- command [argument]...
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

func main() {
	settings := []string{"max_connections=400"}
	flag.Func("c", "a PostgreSQL setting, as `name=value`", func(setting string) error {
		settings = append(settings, setting)
		return nil
	})
	mariadb := flag.Bool("mariadb", false, "start MariaDB too")
	flag.Parse()
	if flag.NArg() == 0 {
		fmt.Fprintln(os.Stderr, "usage: withpg [-mariadb] [-c name=value]... -- command [argument]...")
		os.Exit(2)
	}
	if err := run(settings, *mariadb, flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "withpg:", err)
		os.Exit(1)
	}
}

func run(settings []string, mariadb bool, command []string) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	cluster, err := pgtest.NewCluster(settings...)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cluster.Close()) }()

	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	cmd.Env = append(os.Environ(), pgtest.ClusterVar+"="+cluster.DSN())
	if mariadb {
		var server *pgtest.MariaDB
		if server, err = pgtest.NewMariaDB("max_connections=400"); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, server.Close()) }()
		cmd.Env = append(cmd.Env, pgtest.MariaDBVar+"="+server.DSN())
	}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	return cmd.Run()
}
