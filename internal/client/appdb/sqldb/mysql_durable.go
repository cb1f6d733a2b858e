package sqldb

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

const (
	// minPacket has room for the largest reply, even if the driver escapes each byte.
	minPacket = max(4<<20, 3*ident.MaxResult)

	// Each server lists the variables that it has.
	showSettings = `SHOW SESSION VARIABLES WHERE Variable_name IN ('innodb_flush_log_at_trx_commit', 'log_bin', 'sync_binlog', 'binlog_format',
		'max_allowed_packet', 'read_only', 'tx_read_only', 'transaction_read_only', 'wsrep_on', 'group_replication_single_primary_mode',
		'rpl_semi_sync_master_enabled', 'rpl_semi_sync_source_enabled')`
	showSemiSync = `SHOW GLOBAL STATUS LIKE 'Rpl_semi_sync_%'`

	selectOtherEngines = `SELECT table_name, engine FROM information_schema.tables
		WHERE table_schema = DATABASE() AND engine <> 'InnoDB' AND table_type NOT IN ('SEQUENCE', 'TEMPORARY') ORDER BY 1`
	selectCollations = `SELECT table_name, column_name, collation_name FROM information_schema.columns
		WHERE table_schema = DATABASE() AND table_name IN ('retryledger_receipts', 'retryledger_outbox') AND collation_name IS NOT NULL ORDER BY 1, 2`
)

// show reads the answer to a SHOW statement, with its names in lower case.
func show(ctx context.Context, s *session, statement string) (map[string]string, error) {
	values := map[string]string{}
	err := s.query(ctx, func(scan appdb.Scan) error {
		var name, value string
		err := scan(&name, &value)
		values[strings.ToLower(name)] = value
		return err
	}, statement)
	return values, err
}

func (m mysql) checkTables(ctx context.Context, s *session) error {
	var refusals []error
	err := s.query(ctx, func(scan appdb.Scan) error {
		var table, engine string
		err := scan(&table, &engine)
		if !slices.Contains(m.unwritten, table) || strings.HasPrefix(table, "retryledger_") {
			refusals = append(refusals, fmt.Errorf("table %s has the engine %s, whose writes would not commit and roll back with a receipt: "+
				"convert it to InnoDB or, if it is your own and no handler writes to it, name it in sqltx.MySQL", table, engine))
		}
		return err
	}, selectOtherEngines)
	if err != nil {
		return err
	}
	err = s.query(ctx, func(scan appdb.Scan) error {
		var table, column, collation string
		err := scan(&table, &column, &collation)
		refusals = append(refusals, fmt.Errorf("column %s.%s has the collation %s, which may take two names for one: "+
			"give it the binary type in sqltx.Schema", table, column, collation))
		return err
	}, selectCollations)
	return errors.Join(append(refusals, err)...)
}

// durable can only look, as these settings are the whole server's. It looks each time, since they change with a failover.
func (mysql) durable(ctx context.Context, s *session) (standby bool, err error) {
	is, err := show(ctx, s, showSettings)
	if err != nil {
		return false, err
	}
	var refusals []error
	refuse := func(wrong bool, setting, why string) {
		if wrong {
			refusals = append(refusals, fmt.Errorf("%s is %s, so %s", setting, is[setting], why))
		}
	}
	// MariaDB's 3 syncs more often than 1.
	flush, logged := is["innodb_flush_log_at_trx_commit"], is["log_bin"] == "ON"
	packet, _ := strconv.Atoi(is["max_allowed_packet"])
	refuse(flush != "1" && flush != "3", "innodb_flush_log_at_trx_commit", "a crash could lose a commit: set it to 1")
	refuse(logged && is["sync_binlog"] != "1", "sync_binlog", "a crash could lose a commit: set it to 1")
	refuse(logged && is["binlog_format"] == "STATEMENT", "binlog_format", "nothing can be written under READ COMMITTED: set it to ROW")
	refuse(packet < minPacket, "max_allowed_packet", fmt.Sprint("a reply may not fit in its receipt: set it to at least ", minPacket))
	for _, setting := range []string{"read_only", "tx_read_only", "transaction_read_only"} {
		refuse(is[setting] != "" && is[setting] != "OFF", setting, "this is a read-only session or a replica: use the primary")
	}
	const manyWriters = "a lock on one server would not hold up a commit on another: use a single primary"
	refuse(is["wsrep_on"] == "ON", "wsrep_on", manyWriters)
	refuse(is["group_replication_single_primary_mode"] == "OFF", "group_replication_single_primary_mode", manyWriters)
	return is["rpl_semi_sync_master_enabled"] == "ON" || is["rpl_semi_sync_source_enabled"] == "ON", errors.Join(refusals...)
}

// commitToStandby notices when semi-synchronous replication has given up waiting, which it tells no client.
// Its status is then OFF until a replica has caught up. The witness gives the commit something to wait for.
func (mysql) commitToStandby(ctx context.Context, s *session, witness appdb.Witness) error {
	if err := s.exec(ctx, append(witness, `COMMIT`)...); err != nil {
		return err
	}
	is, err := show(ctx, s, showSemiSync)
	for _, primary := range []string{"rpl_semi_sync_master", "rpl_semi_sync_source"} {
		if err == nil && is[primary+"_status"] == "ON" && is[primary+"_clients"] != "0" {
			return nil
		}
	}
	if err == nil {
		err = errors.New("semi-synchronous replication is enabled, but no replica is keeping up")
	}
	return fmt.Errorf("%w: %w", appdb.ErrUnconfirmed, err)
}
