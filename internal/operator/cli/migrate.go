package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/retryledger/retryledger/internal/server/store/open"
)

func newMigrateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "migrate",
		Short: "Create a database's tables, or bring them up to date",
		Long: "Create a database's tables, or bring them up to date. `serve` does the same when it\n" +
			"starts; run this first if the server's database user may not change the schema.\n" +
			"In a database with the Citus extension, it also distributes the operations table.\n\n" + databaseVariablesHelp,
		Args: arguments(),
	}
	database := addDatabaseFlags(cmd.Flags(), defaultDatabase)
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		db, err := database.name()
		if err != nil {
			return err
		}
		change, err := open.Migrate(cmd.Context(), db)
		if err != nil {
			return err
		}
		text := fmt.Sprintf("Migrated the database from schema %d to %d.\n", change.Before, change.After)
		if change.Before == change.After {
			text = fmt.Sprintf("The database is up to date, at schema %d.\n", change.After)
		}
		if change.Distributed {
			text += "Distributed the operations table by key with Citus.\n"
		}
		return printResult(cmd, *asJSON, migrationJSON(change), text)
	}
	return cmd
}

type migrationJSON struct {
	Before      int  `json:"before"`
	After       int  `json:"after"`
	Distributed bool `json:"distributed"`
}
