package cli

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/retryledger/retryledger/internal/server/store/sqlite"
)

func newBackupCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "backup FILE",
		Short: "Copy a SQLite database, even while it is served",
		Long: "Copy a SQLite database, as of one moment, to a new FILE. For PostgreSQL use pg_dump.\n\n" +
			"A restored ledger has forgotten all that came after the backup, and that work\n" +
			"could run twice. Read docs/backup.md before you serve a copy.\n\n" + databaseVariablesHelp,
		Example: "  retryledger backup --db retryledger.db monday.db",
		Args:    arguments("FILE"),
	}
	database := addDatabaseFlags(cmd.Flags(), defaultDatabase)
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		db, err := database.name()
		switch {
		case err != nil:
			return err
		case strings.Contains(db, "://") || strings.Contains(db, "password="):
			return wrongCall("backup copies only a SQLite file: for PostgreSQL use pg_dump, as docs/backup.md shows")
		case args[0] == "" || args[0] == "-":
			return wrongCall("FILE must be the path of a new file")
		}
		if err := sqlite.Backup(cmd.Context(), db, args[0]); err != nil {
			return err
		}
		return printResult(cmd, *asJSON, map[string]string{"file": args[0]}, fmt.Sprintf("Copied %s to %s.\n", safe(db), safe(args[0])))
	}
	return cmd
}
