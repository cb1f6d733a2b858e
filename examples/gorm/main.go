// Gorm books a seat with GORM on MySQL. It gets one message twice, and books and confirms once.
//
//	retryledger serve --agreements agreements.yaml &
//	go run . -db 'user:password@tcp(127.0.0.1:3306)/shop'
package main

import (
	"context"
	"database/sql"
	"flag"
	"fmt"
	"log"

	"gorm.io/driver/mysql"
	"gorm.io/gorm"

	retryledgerv1 "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sqltx"
	"github.com/retryledger/retryledger/sdk/sqltx/outbox"
)

// Booking has no key that would keep a second one out.
type Booking struct {
	ID   uint
	Seat string
}

// in is orm inside a transaction. Its Transaction is then a savepoint, and its Begin fails.
func in(ctx context.Context, orm *gorm.DB, tx *sql.Tx) *gorm.DB {
	session := orm.Session(&gorm.Session{Context: ctx, SkipDefaultTransaction: true})
	session.Statement.ConnPool = tx
	return session
}

func book(ctx context.Context, orm *gorm.DB, db *sqltx.DB, seat string) ([]byte, error) {
	reply, err := sqltx.Run(ctx, db, func(tx *sql.Tx) (*retryledgerv1.Reply, error) {
		booking := Booking{Seat: seat}
		err := in(ctx, orm, tx).Transaction(func(nested *gorm.DB) error { return nested.Create(&booking).Error })
		if err != nil {
			return nil, err
		}
		result := fmt.Appendf(nil, "booking %d", booking.ID)
		return &retryledgerv1.Reply{Kind: &retryledgerv1.Reply_Data{Data: result}}, outbox.Publish(ctx, db, tx, "confirmations", result)
	})
	return reply.GetData(), err
}

func main() {
	ledger := flag.String("ledger", "127.0.0.1:7411", "the ledger's address")
	dsn := flag.String("db", "", "the application's MySQL database")
	flag.Parse()
	ctx, stop := context.WithCancel(context.Background())
	defer stop()

	orm, err := gorm.Open(mysql.Open(*dsn))
	must(err)
	must(orm.AutoMigrate(&Booking{}))
	pool, err := orm.DB()
	must(err)
	db := sqltx.MySQL(pool)
	rl, err := sdk.Dial(ctx, *ledger, sdk.AsService("payments"))
	must(err)
	defer rl.Close()
	must(sqltx.Setup(ctx, rl, db, "shop/book"))

	for range 2 {
		result, err := rl.Do(ctx, "shop/book", "message-1", []byte("12A"), func(ctx context.Context) ([]byte, error) {
			return book(ctx, orm, db, "12A")
		})
		must(err)
		fmt.Printf("%s\n", result)
	}

	// A service would run its relay for good.
	confirm := func(_ context.Context, m outbox.Message) error {
		fmt.Printf("confirmed %s\n", m.Payload)
		stop()
		return nil
	}
	must(outbox.Relay{DB: db, Routes: map[string]outbox.Route{"confirmations": confirm}}.Run(ctx))
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
