package pgtest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
)

// Cluster is a throwaway PostgreSQL server on loopback, which syncs to disk like
// a real one. It needs no test. Its methods are not safe for concurrent use.
type Cluster struct {
	folder   string
	port     int
	settings []string
	server   *process
}

// Replication says whether a primary's commits wait for a standby.
type Replication bool

// The kinds of Replication.
const (
	Asynchronous Replication = false
	Synchronous  Replication = true
)

// NewCluster creates and starts a cluster, with settings such as "max_connections=400".
func NewCluster(settings ...string) (*Cluster, error) {
	return newCluster(settings, "initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale")
}

const followedSynchronously = "EXISTS (SELECT FROM pg_stat_replication WHERE state = 'streaming' AND sync_state = 'sync')"

// NewStandby starts a copy of the cluster that follows it.
func (c *Cluster) NewStandby(replication Replication) (*Cluster, error) {
	standby, err := newCluster(c.settings, "pg_basebackup", "--dbname="+c.DSN(), "--write-recovery-conf", "--checkpoint=fast")
	if err != nil {
		return nil, err
	}
	following := "EXISTS (SELECT FROM pg_stat_replication WHERE state = 'streaming')"
	if replication == Synchronous {
		following = followedSynchronously
		err = c.Set("synchronous_standby_names", "*")
	}
	if err == nil {
		err = c.await(following)
	}
	if err != nil {
		return nil, errors.Join(err, standby.Close())
	}
	return standby, nil
}

// newCluster starts a server on the data that a program makes.
func newCluster(settings []string, program string, args ...string) (_ *Cluster, err error) {
	c := &Cluster{settings: settings}
	defer func() {
		if err != nil {
			err = errors.Join(err, c.Close())
		}
	}()
	if c.folder, err = newFolder(); err != nil {
		return nil, err
	}
	if err := run(c.folder, program, append(args, "--no-sync", "--pgdata="+c.data())...); err != nil {
		return nil, err
	}
	if c.port, err = freePort(); err != nil {
		return nil, err
	}
	if err := c.Restart(); err != nil {
		return nil, err
	}
	return c, nil
}

func (c *Cluster) data() string { return filepath.Join(c.folder, "data") }

// Addr is the cluster's host and port, which a restart keeps.
func (c *Cluster) Addr() string { return "127.0.0.1:" + strconv.Itoa(c.port) }

// DSN is the URL of the cluster's first database, as its superuser.
func (c *Cluster) DSN() string {
	return "postgres://postgres@" + c.Addr() + "/postgres?sslmode=disable"
}

// Stop shuts the cluster down cleanly.
func (c *Cluster) Stop() error { return c.server.end(os.Interrupt) }

// Crash ends the cluster with no checkpoint. What it had not written to its log is lost.
func (c *Cluster) Crash() error { return c.server.end(syscall.SIGQUIT) }

// Restart stops the cluster if it runs, starts it, and waits until it answers.
func (c *Cluster) Restart() (err error) {
	if err := c.Stop(); err != nil {
		return err
	}
	args := []string{"-D", c.data(), "-p", strconv.Itoa(c.port), "-c", "listen_addresses=127.0.0.1", "-c", "unix_socket_directories="}
	for _, setting := range c.settings {
		args = append(args, "-c", setting)
	}
	c.server, err = launch(func() error { return holds(c.DSN(), "true") }, c.folder, "postgres", args...)
	return err
}

// Set changes a setting that needs no restart, and waits until new sessions have
// it. The value must be spelt as SHOW prints it.
func (c *Cluster) Set(name, value string) error {
	err := execute(c.DSN(), "SET default_transaction_read_only = off",
		fmt.Sprintf("ALTER SYSTEM SET %s = '%s'", name, value), "SELECT pg_reload_conf()")
	if err != nil {
		return err
	}
	return c.await(fmt.Sprintf("current_setting('%s') = '%s'", name, value))
}

// SetReadOnly makes every session refuse writes, or accept them again. Open
// sessions follow at their next statement.
func (c *Cluster) SetReadOnly(readOnly bool) error {
	value := "off"
	if readOnly {
		value = "on"
	}
	return c.Set("default_transaction_read_only", value)
}

// Promote turns a standby into a primary.
func (c *Cluster) Promote() error {
	if err := execute(c.DSN(), "SELECT pg_promote(wait => false)"); err != nil {
		return err
	}
	return c.await("NOT pg_is_in_recovery()")
}

// Close ends the cluster and deletes its files.
func (c *Cluster) Close() error {
	return errors.Join(c.Crash(), os.RemoveAll(c.folder))
}

func (c *Cluster) await(condition string) error {
	return c.server.await(func() error { return holds(c.DSN(), condition) })
}
